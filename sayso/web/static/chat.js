// The chat page's entry point. It shows the server's updates and connects buttons to their actions.

import * as actions from "./actions.js";
import * as composer from "./composer.js";
import { listen } from "./connection.js";
import { showWaiting, wire } from "./frame.js";
import * as sidebar from "./sidebar.js";
import * as transcript from "./transcript.js";

wire(actions);
listen((update) => {
  if ("waiting" in update) showWaiting(update.waiting);
  transcript.show(update);
  if ("busy" in update) composer.setBusy(update.busy);
  sidebar.show(update);
});
