"""The commands, as `/help` and the platforms' own menus list them."""

MENU = {
    "help": "List the commands",
    "new": "Start a fresh conversation, keeping the files",
    "stop": "Stop the current run",
    "pause": "Pause the current run at its next step",
    "resume": "Continue a paused run",
    "status": "Show what is running and what waits",
    "steer": "Add an instruction to the running turn",
    "retry": "Answer the last message again",
    "plan": "Make a plan for a goal, and work through it",
    "compact": "Summarise the conversation, to make room",
    "agent": "List the agents, or switch to one",
    "model": "List the models, or switch to one",
    "approve": "Approve a request: reply to its card, or give its id",
    "deny": "Deny a request, with a reason if you like",
    "memory": "List what I remember about you, or forget some",
    "schedules": "List your schedules, or pause or delete one",
    "tools": "List the tools, servers and skills",
    "whoami": "Show your id and your role",
}
