// The server's models, and the choice among them.

import { listModels } from "./api.js";
import { $ } from "./dom.js";

const select = $("#model");
let models = [];

export const chosen = () => models.find(({ id }) => id === select.value);

/** What a model does with a message: "chat", "convert" or "transcribe". */
export const taskOf = (model) =>
  ({ ocr: "convert", transcription: "transcribe" })[model?.kind] ?? "chat";

/** Whether a model takes a kind of file. */
export function takes(model, kind) {
  if (taskOf(model) === "transcribe") return kind === "audio" || kind === "video";
  if (taskOf(model) === "convert") return kind === "image" || kind.endsWith("document");
  return model.input_modalities.includes(kind === "document" ? "image" : kind);
}

export const takerOf = (kind) => models.find((model) => takes(model, kind));

export function transcriber() {
  const able = models.filter((model) => taskOf(model) === "transcribe");
  return able.find((model) => model.loaded) ?? able[0];
}

/** Why the chosen model cannot have a file, if that is so. */
export function refusal({ name, kind }) {
  if (!kind || !chosen() || takes(chosen(), kind)) return "";
  const remedy = takerOf(kind) ? ` Choose one that does, such as ${takerOf(kind).id}.` : "";
  return `${name}: this model takes no ${kind === "audio" ? kind : `${kind}s`}.${remedy}`;
}

/** Models come and go while the page is open, since the server can restart or pull one. */
export async function refreshModels(signal) {
  const answers = ({ kind }) => !["embedding", "reranker", "completion"].includes(kind);
  models = (await listModels(signal)).filter(answers);
  const ids = models.map(({ id }) => id);
  // Replacing the options would close the open list.
  if (String(ids) !== String([...select.options].map(({ value }) => value))) {
    const loaded = models.find((model) => model.loaded)?.id;
    const wanted = [select.value, localStorage["foveal.model"], loaded, ids[0]];
    select.replaceChildren(...ids.map((id) => new Option(id, id)));
    select.value = wanted.find((id) => ids.includes(id));
  }
  select.disabled = models.length < 2;
  if (!models.length) throw new Error("This server has no model that chats, reads or transcribes.");
  showChoice();
}

function showChoice() {
  const model = chosen();
  const task = taskOf(model);
  const takesFiles = ["image", "video", "audio"].some(takerOf);
  const hears = takes(model, "audio") || (task === "chat" && transcriber());
  select.title = model.id;
  document.body.dataset.task = task === "chat" && takes(model, "image") ? "look" : task;
  $("#pick").hidden = !takesFiles;
  // A browser lends its microphone only to localhost and to HTTPS.
  $("#record").hidden = !navigator.mediaDevices || !hears;
  $("#message").placeholder = $("#message").dataset[task];
}

select.addEventListener("change", () => {
  localStorage["foveal.model"] = select.value;
  showChoice();
});
