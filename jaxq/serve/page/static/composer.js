// The box in which a message is written, with the system prompt and the button that sends or stops.

import {chosenModel} from "./connection.js";
import {announce, byId, fitHeight, setText, submitOnEnter} from "./dom.js";
import {showDefaults} from "./pictures.js";
import {send, stop} from "./replies.js";
import {change} from "./settings.js";
import {save, store} from "./store.js";

const DOUBLE_CLICK_MS = 500;
const MAX_FILE_BYTES = 2 ** 20;

const prompt = byId("prompt"), system = byId("system"), button = byId("send");
let lastClick = -Infinity;

export function showComposer() {
  const model = chosenModel(), draws = model?.kind === "image", chat = store.current;
  const isOpen = byId("toggle-system").ariaExpanded === "true";
  byId("chat-options").hidden = draws;
  byId("system-field").hidden = draws || !isOpen;
  byId("picture-options").hidden = !draws;
  if (draws) showDefaults(model);
  prompt.placeholder = draws ? "Describe a picture" : "Write a message";
  setText(byId("greeting"), draws ? "What shall we draw?" : "What is on your mind?");
  if (system.value !== chat.system) system.value = chat.system;
  byId("toggle-system").classList.toggle("set", Boolean(chat.system.trim()));
  setText(button, store.running.has(chat.id) ? "Stop" : "Send");
}

function setDraft(text) {
  prompt.value = text;
  fitHeight(prompt);
}

function submit() {
  const chat = store.current;
  if (prompt.value.trim() && !send(chat, chat.leaf, prompt.value)) return;
  setDraft("");
  prompt.focus();
}

/** Send turns into Stop and back, so the second half of a double click must do nothing. */
function onButton(event) {
  event.preventDefault();
  const isByPointer = event.detail > 0;
  const isRepeat = event.detail > 1 || (isByPointer && event.timeStamp - lastClick < DOUBLE_CLICK_MS);
  if (isRepeat) return prompt.focus();
  if (isByPointer) lastClick = event.timeStamp;
  if (!store.running.has(store.current.id)) return submit();
  // Enter in a picture's field also clicks the button, and is no wish to stop.
  if (event.target === document.activeElement || isByPointer) stop(store.current);
  prompt.focus();
}

/** A file's text goes into the draft, where it can be seen and changed. */
async function addFile(file) {
  if (file.size > MAX_FILE_BYTES) return announce(`${file.name} is larger than 1 MiB.`, {isError: true});
  const text = await file.text();
  if (/[\0\uFFFD]/.test(text)) return announce(`${file.name} is not text in UTF-8.`, {isError: true});
  let fence = "```";
  while (text.includes(fence)) fence += fence;
  setDraft(`${prompt.value.trimEnd()}\n\n${file.name}:\n${fence}\n${text.trimEnd()}\n${fence}\n`.trimStart());
}

export function setUpComposer() {
  button.onclick = onButton;
  submitOnEnter(prompt, submit);
  prompt.oninput = () => fitHeight(prompt);
  prompt.addEventListener("keydown", event => {
    if (event.key === "Escape") stop(store.current);
  });
  byId("toggle-system").onclick = ({target}) => {
    target.ariaExpanded = String(target.ariaExpanded !== "true");
    showComposer();
    system.focus();
  };
  system.oninput = () => {
    store.current.system = system.value;
    change({system: system.value});
    save(store.current);
  };
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = async ({target}) => {
    for (const file of [...target.files]) await addFile(file);
    target.value = "";
    prompt.focus();
  };
  try {
    setDraft(prompt.value || (sessionStorage.getItem("jaxq-draft") ?? ""));
    addEventListener("pagehide", () => sessionStorage.setItem("jaxq-draft", prompt.value));
  } catch {
    // The browser forbids storage, so a draft does not outlive a reload.
  }
}
