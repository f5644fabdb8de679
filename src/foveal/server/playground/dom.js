// Small helpers for the page.

export const $ = (selector, root = document) => root.querySelector(selector);
export const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

/** Whether the keyboard is on the screen. It has no Shift+Enter, and it hides the answer. */
export const isTouch = () => matchMedia("(hover: none)").matches;

export function showError(text) {
  $("#error").textContent = text;
}

export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page has no clipboard API over plain HTTP, which is how a phone reaches a computer.
    const field = Object.assign(document.createElement("textarea"), { value: text });
    Object.assign(field, { className: "unseen", readOnly: true });
    document.body.append(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    button.focus();
    if (!isCopied) return showError("The browser does not let this page copy.");
  }
  $("#announcement").textContent = "Copied.";
  button.classList.add("done");
  setTimeout(() => button.classList.remove("done"), 1500);
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
