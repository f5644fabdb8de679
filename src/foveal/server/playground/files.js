// Attached files. The server decides what a file is, and draws it, since a browser knows fewer.
// A file is {name, url, kind, pages, picture}, and has all of those once it is `ready`.

import { preview } from "./api.js";

export function readFile(blob) {
  const file = { name: blob.name };
  file.ready = new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("it cannot be read"));
    reader.readAsDataURL(blob);
  })
    .then(async (url) => void Object.assign(file, { url }, await preview(url)))
    .catch((error) => void (file.problem = `${file.name}: ${error.message}`));
  return file;
}

export function picture(file) {
  const image = Object.assign(new Image(), { alt: file.name, title: file.name });
  Promise.resolve(file.ready).then(() => {
    if (file.picture) image.src = file.picture;
    if (file.pages > 1) image.title += `, ${file.pages} pages`;
  });
  return image;
}

export function contentPart({ kind, url, name, problem }, detail) {
  if (problem) throw new Error(problem);
  if (kind === "video") return { type: "video_url", video_url: { url } };
  if (kind === "file") return { type: "file", file: { file_data: url, filename: name, detail } };
  return { type: "image_url", image_url: { url, detail } };
}

/** The server counts a chat's images from 0, with each page of a document as one. */
export function withFileName(message, files) {
  const names = {
    image: files.flatMap(({ name, pages }) => Array(pages ?? 0).fill(name)),
    video: files.filter(({ kind }) => kind === "video").map(({ name }) => name),
  };
  const place = /^(?:messages\S*: )?(image|video) (\d+)(?:(, page \d+) of the file .*?['"])?:/;
  return message.replace(place, (all, kind, n, page = "") =>
    names[kind][n] ? `${names[kind][n]}${page}:` : all,
  );
}
