"""The interfaces through which the runtime uses the outside world.

`sayso.adapters` implements them: the store, models, tools, knowledge bases, the cluster's registry
and bus, and the smaller services in `services`.
"""
