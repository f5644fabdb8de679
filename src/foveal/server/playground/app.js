// The conversation: its turns, its controls, and its place among the stored chats.

import { render } from "./api.js";
import { $, fromTemplate, showError } from "./dom.js";
import { draft, joined } from "./draft.js";
import { whenRead } from "./files.js";
import { chosen, refreshModels, refusal, taskOf } from "./models.js";
import { deleteChat, filesOf, listChats, loadChat, newChat, saveChat } from "./store.js";
import { TASKS } from "./tasks.js";
import { TurnView } from "./view.js";

const SAVE_EVERY = 1000; // Milliseconds, while an answer streams.

const settings = $("#settings");

let chat = newChat();
let running = null; // The AbortController of the answer under way.
let following = true; // Whether the conversation scrolls as it grows.
let saving = 0; // How many writes are under way.
let isKept = true; // Whether the last write succeeded.

// Turns

/** A model that converts or transcribes gets each file in a turn of its own. */
async function send() {
  await draft.ready;
  if ($("#send").disabled || !mayAsk()) return;
  const { text, files } = draft;
  const isOneByOne = taskOf(chosen()) !== "chat" && files.length > 1;
  draft.text = "";
  for (const group of isOneByOne ? files.map((file) => [file]) : [files]) {
    if (!group.every((file) => draft.files.includes(file))) continue; // It has been removed.
    draft.files = draft.files.filter((file) => !group.includes(file));
    const own = chat;
    const turn = await ask({ text, files: group });
    if (own !== chat) return;
    if (!hasAnswer(turn)) takeBack();
    if (hasFailed(turn)) return;
  }
}

/** Asks the last question again. The old answer stays if no new one comes. */
async function retry() {
  if (!mayAsk()) return;
  const own = chat;
  const old = removeLast();
  if (hasAnswer(await ask(old))) return;
  own.turns.splice(-1, 1, old);
  save(own);
  if (own !== chat) return;
  $("#turns").lastChild.remove();
  show(old).finish();
}

/** Puts the last turn back in the draft, ahead of whatever was written meanwhile. */
function takeBack() {
  const { text, files } = removeLast();
  draft.text = joined(text, draft.text);
  draft.files = [...files, ...draft.files];
  draft.focus();
}

function removeLast() {
  $("#turns").lastChild.remove();
  return chat.turns.pop();
}

const hasFailed = (turn) => ["abort", "error"].includes(turn.finishReason);
const hasAnswer = (turn) => turn.answer || turn.reasoning || turn.pages.length || !hasFailed(turn);

function mayAsk() {
  if (running) return false;
  if (!settings.checkValidity()) settings.togglePopover(true);
  return settings.reportValidity();
}

/** Adds a turn to the chat, and runs it to its end. */
async function ask({ text, files }) {
  const own = chat;
  const turn = { text, files, answer: "", reasoning: "", pages: [], notes: [], figures: {} };
  const view = show(turn);
  const { signal } = setRunning(new AbortController());
  own.turns.push(turn);
  save(own);
  showError("");
  $("#announcement").textContent = "Waiting for the answer.";
  draft.focus();
  following = true;

  try {
    const stopped = new Promise((_, reject) => (signal.onabort = reject));
    await Promise.race([stopped, Promise.all([refreshModels(signal), ...files.map(whenRead)])]);
    const problems = joined(...files.map((file) => file.problem ?? refusal(file)));
    if (problems) throw new Error(problems);
    const model = chosen();
    Object.assign(turn, { model: model.id, task: taskOf(model) });
    save(own); // Only now are all of its files ready to be stored.
    if (model.loaded === false) view.wait("Loading the model…");
    const values = Object.fromEntries(new FormData(settings));
    const context = { model, turns: own.turns, settings: values, signal };
    let saved = 0;
    for await (const _ of TASKS[turn.task](turn, context)) {
      view.update();
      if (Date.now() - saved < SAVE_EVERY || !(turn.answer || turn.reasoning)) continue;
      saved = Date.now();
      save(own);
    }
    turn.finishReason ??= "stop";
  } catch (error) {
    turn.finishReason = signal.aborted ? "abort" : "error";
    if (!signal.aborted) showError(error.message);
  }
  setRunning(null);
  save(own);
  if (hasAnswer(turn)) view.finish().then((text) => ($("#announcement").textContent = text));
  return turn;
}

function show(turn) {
  const view = new TurnView(turn);
  $(".retry", view.element).onclick = retry;
  $(".edit", view.element).onclick = () => running || takeBack();
  $("#turns").append(view.element);
  return view;
}

function setRunning(controller) {
  if (document.activeElement === $("#stop")) draft.focus();
  $("#send").hidden = Boolean(controller);
  $("#stop").hidden = !controller;
  return (running = controller);
}

// Stored chats

async function save(own) {
  if (own.isDeleted) return;
  saving++;
  try {
    await saveChat(own);
    isKept = true;
  } catch (error) {
    if (isKept) showError(`The browser cannot keep this chat: ${error?.message || error?.name}`);
    isKept = false;
  }
  saving--;
}

function open(other) {
  running?.abort();
  chat = other;
  following = true;
  showError("");
  draft.open(chat.attached);
  $("#turns").replaceChildren();
  for (const turn of chat.turns) {
    turn.finishReason ??= "abort";
    const view = show(turn);
    if (hasAnswer(turn)) view.finish();
  }
  if (chat.turns.length && !hasAnswer(chat.turns.at(-1))) takeBack();
  draft.focus();
}

const isSafe = () => !saving && (isKept || isEmpty()) && filesOf(chat).every((file) => file.kind);
const isEmpty = () => !chat.turns.length && !chat.attached.length;
const mayLeave = () => isKept || isEmpty() || confirm("This chat is not kept. Leave it?");

async function showChats() {
  const chats = await listChats().catch(() => []);
  $("#chats ul").replaceChildren(...chats.map(listed));
}

function listed({ id, time, title }) {
  const item = fromTemplate("#chat");
  item.ariaCurrent = String(id === chat.id);
  $("span", item).textContent = title;
  $("time", item).textContent = new Date(time).toLocaleDateString([], { dateStyle: "medium" });
  $(".open", item).onclick = async () => {
    if (id !== chat.id && mayLeave()) open(await loadChat(id));
    $("#chats").hidePopover();
  };
  $(".delete", item).title = `Delete ${title}`;
  $(".delete", item).onclick = async () => {
    if (!confirm(`Delete "${title}"?`)) return;
    if (id === chat.id) {
      chat.isDeleted = true; // Its answer may still be ending, and must not write it again.
      open(newChat());
    }
    await deleteChat(id);
    showChats();
  };
  return item;
}

/** The tab knows its chat and its draft, for Reload and Back. All tabs share the settings. */
function remember() {
  sessionStorage["foveal.tab"] = JSON.stringify({ id: chat.id, text: draft.text });
}

async function restore() {
  const values = JSON.parse(localStorage["foveal.settings"] ?? "[]");
  for (const [name, value] of values) settings[name].value = value;
  const { id, text = "" } = JSON.parse(sessionStorage["foveal.tab"] ?? "{}");
  draft.text = text;
  draft.focus(); // An autofocus attribute would race with this.
  if (!id) return;
  const blank = chat;
  chat.id = id; // A second reload must find it too.
  const stored = await loadChat(id);
  if (chat === blank) open(stored);
}

// The controls

/** Keeps the end in view as text and images arrive, unless the reader has scrolled back. */
function followTheEnd(scroller) {
  let previousTop = 0;
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 4) following = true;
    else if (scrollTop < previousTop) following = false;
    previousTop = scrollTop;
  };
  scroller.onclick = () => {
    if (!running) following = false; // Unfolding finished reasoning must not move the page.
  };
  const observer = new ResizeObserver(() => {
    if (following && chat.turns.length) scroller.scrollTop = scroller.scrollHeight;
  });
  observer.observe(scroller);
  observer.observe($("#turns"));
}

draft.onfiles = () => {
  chat.attached = draft.files;
  save(chat);
};
$("#composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("#stop").onclick = ({ detail }) => {
  if (detail < 2) running?.abort(); // It takes Send's place, and so a double click's second half.
};
document.onkeydown = ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing && !$(":popover-open, dialog")) running?.abort();
};
$("#new").onclick = () => {
  if (!chat.turns.length || !mayLeave()) return draft.focus();
  const { files } = draft;
  draft.files = []; // The draft comes along.
  open(newChat());
  draft.files = files;
  $("#announcement").textContent = "New chat.";
};
$("#chats").addEventListener("beforetoggle", ({ newState }) => newState === "open" && showChats());
settings.oninput = () => {
  localStorage["foveal.settings"] = JSON.stringify([...new FormData(settings)]);
};

document.onvisibilitychange = remember; // A phone may drop a hidden tab with no further event.
onbeforeunload = (event) => {
  remember();
  if (!isSafe()) event.preventDefault();
};
onfocus = () => refreshModels().catch(() => {});

followTheEnd($("#scroller"));
render("").catch(() => {}); // The server loads its renderer now, and not during the first answer.
draft.ready = restore()
  .catch(() => {}) // If the browser has no storage, the first write says so.
  .then(() => refreshModels())
  .catch((error) => showError(error.message));
