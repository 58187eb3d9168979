// The one message that floats over the page. An error stays until it is dismissed or replaced.

import {$, topDialog} from "./dom.js";

const notice = $("#notice");
let timer;

function show(message, className) {
  clearTimeout(timer);
  stayOnTop();
  Object.assign(notice, {className, hidden: false});
  $("p", notice).textContent = message;
}

/** An open dialog covers all that is outside it. */
const stayOnTop = () => (topDialog() ?? document.body).append(notice);

export const complain = message => show(message, "error");
export const dismiss = () => { notice.hidden = true; };

export function inform(message) {
  show(message, "");
  timer = setTimeout(dismiss, 5000);
}

$("button", notice).onclick = dismiss;
document.addEventListener("close", stayOnTop, {capture: true});
// Handlers therefore need no catch of their own.
addEventListener("unhandledrejection", event => {
  event.preventDefault();
  complain(event.reason.message);
});
