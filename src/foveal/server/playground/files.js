// Attached files. The server decides what a file is, and draws it, since a browser knows fewer.
// A file is {id, name, type, bytes, kind, pages, picture}. It has a kind once it has been read.

import { preview } from "./api.js";
import { $, fromTemplate } from "./dom.js";
import { newId } from "./store.js";

// These are apart from the files, so that they are not stored.
const readings = new WeakMap(); // From a file to {done, controller}.
const passwords = new WeakMap();

export function readFile(blob) {
  const file = { id: newId(), name: blob.name, type: blob.type };
  const controller = new AbortController();
  const read = async () => {
    // This is a copy, so the chat does not change with the file on the disk.
    file.bytes = await blob.arrayBuffer().catch(() => {
      throw new Error("it cannot be read");
    });
    const url = await dataUrl(file);
    const ask = (password) => preview({ url, password }, controller.signal);
    Object.assign(file, await unlocked(file, ask));
  };
  const done = read().catch((error) => void (file.problem = `${file.name}: ${error.message}`));
  readings.set(file, { done, controller });
  return file;
}

export const whenRead = async (file) => readings.get(file)?.done;
export const stopReading = (file) => readings.get(file)?.controller.abort();
export const asFile = ({ bytes, name, type }) => new File([bytes], name, { type });

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    // The result is empty if it would be longer than a string can be.
    reader.onloadend = () =>
      reader.result ? resolve(reader.result) : reject(new Error("it is too large"));
    reader.readAsDataURL(asFile(file));
  });
}

/** Makes a request about a file, and asks the user for its password for as long as it needs one. */
export async function unlocked(file, request) {
  for (;;) {
    try {
      return await request(passwords.get(file));
    } catch (error) {
      const password = error.param === "password" && (await askPassword(file));
      if (!password) throw error;
      passwords.set(file, password);
    }
  }
}

function askPassword(file) {
  const dialog = document.body.appendChild(fromTemplate("#password"));
  $("b", dialog).textContent = file.name;
  $(".wrong", dialog).hidden = !passwords.has(file);
  $("[type=button]", dialog).onclick = () => dialog.close();
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue && $("input", dialog).value);
    };
  });
}

export async function pictureOfPage(file, page) {
  if (!page) return file.picture;
  return (await preview({ url: await dataUrl(file), page, password: passwords.get(file) })).picture;
}

/** A file as it is shown. Its name stands in until the server has drawn it. */
export function card(file) {
  const view = fromTemplate("#file");
  const image = Object.assign($("img", view), { alt: file.name });
  view.title = $(".name", view).textContent = file.name;
  whenRead(file).then(() => {
    if (file.problem) return;
    view.dataset.kind = file.kind;
    const pages = file.pages === 1 ? "1 page" : `${file.pages} pages`;
    const about = { document: pages, "locked document": `${pages}, locked`, video: "Video" };
    $(".about", view).textContent = about[file.kind] ?? "";
    if (file.picture) image.src = file.picture;
    else image.replaceWith(player(file));
  });
  return view;
}

function player(file) {
  const src = URL.createObjectURL(asFile(file));
  return Object.assign(new Audio(), { controls: true, preload: "metadata", src });
}
