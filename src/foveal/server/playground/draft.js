// The message that is being written, and the ways in which files and speech get into it.

import { transcribe } from "./api.js";
import { $, fromTemplate, isTouch, showError } from "./dom.js";
import { card, readFile, stopReading, whenRead } from "./files.js";
import { chosen, refusal, takerOf, takes, transcriber } from "./models.js";
import { record } from "./recorder.js";

const message = $("#message");
const items = new WeakMap(); // From a file to its place in the list.
let files = [];
let recording = null; // The AbortController that ends it.

export const draft = {
  ready: null, // It settles once the page knows its chat and its models. Files and sends wait.
  onfiles() {}, // It is called when they change, and again when one has been read.

  get text() {
    return message.value;
  },

  set text(text) {
    message.value = text;
    message.oninput();
  },

  get files() {
    return files;
  },

  set files(list) {
    draft.open(list);
    draft.onfiles();
  },

  /** Shows a stored chat's files, which is no change to them. */
  open(list) {
    const unread = list.filter((file) => !file.kind && !files.includes(file));
    for (const file of unread) whenRead(file).then(() => vet(file));
    files = list;
    $("#attachments").replaceChildren(...files.map(item));
    message.oninput();
  },

  focus() {
    if (!isTouch()) message.focus();
  },
};

export const joined = (...texts) => texts.filter(Boolean).join("\n");

async function attach(blobs) {
  await draft.ready;
  showError("");
  draft.files = [...files, ...blobs.map(readFile)];
  draft.focus();
}

/** A file that another model could take stays, so that the user can choose that model. */
function vet(file) {
  if (!files.includes(file)) return;
  const problem = file.problem ?? refusal(file);
  const shown = $("#error").textContent;
  if (problem && !shown.includes(problem)) showError(joined(shown, problem));
  if (file.problem || (problem && !takerOf(file.kind))) remove(file);
  else draft.onfiles();
}

function remove(file) {
  draft.files = files.filter((other) => other !== file);
  stopReading(file);
}

function item(file) {
  if (items.has(file)) return items.get(file);
  const view = fromTemplate("#attachment");
  view.prepend(card(file));
  $("button", view).title = `Remove ${file.name}`;
  $("button", view).onclick = () => {
    remove(file);
    showError("");
    draft.focus();
  };
  items.set(file, view);
  return view;
}

/** A model that hears gets the recording. For any other, it is dictation. */
async function takeRecording(file) {
  if (takes(chosen(), "audio")) return attach([file]);
  try {
    let last; // It repeats the events before it.
    for await (last of await transcribe({ model: transcriber().id, file }));
    const { text, problems = [] } = last;
    draft.text = joined(draft.text, text.trim());
    showError(joined(...problems) || (text.trim() ? "" : "No speech was found."));
    draft.focus();
  } catch (error) {
    await attach([file]); // It must not be lost.
    showError(error.message);
  }
}

$("#record").onclick = async ({ currentTarget: button }) => {
  if (recording) return recording.abort();
  recording = new AbortController();
  button.ariaPressed = "true";
  showError("");
  const file = await record(recording.signal).catch((error) => showError(error.message));
  recording = null;
  button.ariaPressed = "false";
  button.disabled = true;
  if (file) await takeRecording(file);
  button.disabled = false;
};

message.oninput = () => {
  $("#send").disabled = !message.value.trim() && !files.length;
};
message.onkeydown = (event) => {
  // Safari ends a composition before its last key arrives, and marks that key only by this code.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
  if (event.shiftKey || (isTouch() && !event.ctrlKey && !event.metaKey)) return;
  event.preventDefault();
  $("#composer").requestSubmit();
};
$("#model").addEventListener("change", () => {
  showError("");
  files.forEach(vet);
});
for (const suggestion of $("#suggestions").children) {
  suggestion.onclick = () => {
    draft.text = joined(draft.text, suggestion.textContent);
    draft.focus();
  };
}

$("#pick").onclick = () => $("#picker").click();
$("#picker").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = ""; // Otherwise the same file could not be picked again.
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of the text along with the text, which is what is meant.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = (event) => {
  if (!event.relatedTarget) document.body.classList.remove("dropping");
};
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
