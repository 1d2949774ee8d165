"""The stored state of chats: the commands and queries that channels use in place of tables.

Every channel belongs to the default tenant. This package applies that tenant, so that no code in
`sayso.channels` has to.
"""
