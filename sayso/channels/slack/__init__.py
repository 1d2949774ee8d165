"""The Slack channel, built on slack-bolt. It receives events by Socket Mode or by webhook."""
