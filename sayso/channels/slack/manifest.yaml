# Paste this at https://api.slack.com/apps: Create New App, then From a manifest.
display_information:
  name: Sayso
  description: An agent with real tools, whose risky calls run only on someone's say-so
features:
  app_home:
    home_tab_enabled: false
    messages_tab_enabled: true
    messages_tab_read_only_enabled: false
  bot_user:
    display_name: Sayso
    always_online: true
  # One command stands for all, since Slack reserves names such as /status and other apps may
  # claim the rest. Any other that you add here, /stop for one, is understood as well.
  slash_commands:
    - command: /sayso
      description: Give Sayso a command
      usage_hint: help | new | stop | status | diff | undo | workspace | approve | deny | edit | connections | whoami
      should_escape: false
oauth_config:
  scopes:
    bot:
      - app_mentions:read
      - channels:history
      - channels:read # The four :read scopes list its chats, to find messages missed while down.
      - chat:write
      - chat:write.public # To answer /sayso in a public channel that the bot has not joined.
      - commands
      - files:read
      - files:write
      - groups:history
      - groups:read
      - im:history
      - im:read
      - im:write # To open a direct message with an approver.
      - mpim:history
      - mpim:read
      - reactions:write
      - usergroups:read # To look up the user groups that the settings name.
      - users:read
settings:
  event_subscriptions:
    bot_events:
      - app_mention
      - message.channels
      - message.groups
      - message.im
      - message.mpim
  interactivity:
    is_enabled: true
  org_deploy_enabled: false
  socket_mode_enabled: true
  token_rotation_enabled: false
