// The entry point of the console's pages.

import * as conversations from "./conversations.js";
import * as copying from "./copying.js";
import * as decisions from "./decisions.js";
import { localTimes } from "./dom.js";
import * as forms from "./forms.js";
import { wire } from "./frame.js";
import { refresh } from "./live.js";

localTimes(document);
wire({ ...conversations, ...copying, ...decisions, ...forms }, refresh);
