// The entry point of the console's pages.

import * as decisions from "./decisions.js";
import { localTimes } from "./dom.js";
import * as forms from "./forms.js";
import { wire } from "./frame.js";
import { refresh } from "./live.js";

localTimes(document);
wire({ ...decisions, ...forms }, refresh);
