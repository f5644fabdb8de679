// What each kind of model is asked. A task fills in a turn, and yields whenever that has changed.
// A turn is {text, files, model, task, answer, reasoning, pages, notes, figures, finishReason}.

import { convert, streamChat, transcribe } from "./api.js";
import { asFile, dataUrl, unlocked } from "./files.js";
import { takes } from "./models.js";

export const TASKS = { chat, convert: convertDocument, transcribe: transcribeRecording };

/** The settings apply to earlier turns too, so low detail can shorten a whole conversation. */
async function* chat(turn, { model, turns, settings, signal }) {
  const { system, temperature, maxTokens, detail } = settings;
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  const sent = [];
  const unsent = (turn.notes = []);
  for (const earlier of turns) {
    const { text, files, task, answer } = earlier;
    // A converted document or a transcript goes on as its text, which any model can read.
    const taken = files.filter(({ kind }) => task === "chat" && takes(model, kind));
    const left = files.filter((file) => !taken.includes(file)).map(({ name }) => name);
    const lines = left.map((name) => (task === "chat" ? `[${name}]` : `Write out ${name}.`));
    const words = [...lines, text].filter(Boolean).join("\n");
    const parts = await Promise.all(taken.map((file) => contentPart(file, detail)));
    if (words) parts.push({ type: "text", text: words });
    messages.push({ role: "user", content: taken.length ? parts : words });
    if (earlier !== turn) messages.push({ role: "assistant", content: answer });
    if (task === "chat") unsent.push(...left.map((name) => `This model did not get ${name}.`));
    sent.push(...taken);
  }
  const number = (value) => (value ? Number(value) : undefined);
  const limits = { temperature: number(temperature), max_tokens: number(maxTokens) };
  try {
    for await (const piece of streamChat({ model: model.id, messages, ...limits }, signal)) {
      turn.answer += piece.content;
      turn.reasoning += piece.reasoning;
      turn.finishReason ??= piece.finishReason;
      turn.figures = piece.figures;
      if (piece.media) turn.notes = [...unsent, ...omissions(turn.files, piece.media)];
      yield;
    }
  } catch (error) {
    const isFull = error.message.includes("maximum context length");
    throw new Error(isFull ? tooMuch(model, sent, maxTokens) : withFileName(error.message, sent));
  }
}

async function* convertDocument(turn, { model, signal }) {
  const file = onlyFile(turn, "reads documents");
  const document = { type: "document_url", document_url: await dataUrl(file) };
  const request = { model: model.id, document, prompt: turn.text.trim() || undefined };
  const start = performance.now();
  const events = await unlocked(file, (password) => convert({ ...request, password }, signal));
  for await (const { page, time } of events) {
    if (page) {
      turn.pages.push(page);
      turn.answer = markdownOf(turn.pages, file.pages);
    }
    turn.figures = { pages: `${turn.pages.length} of ${file.pages}`, took: time - start };
    yield;
  }
}

/** The text itself says what is doubtful or missing, since it will be copied out of this page. */
function markdownOf(pages, count) {
  const blocks = pages.flatMap(({ index, markdown, problems }) => {
    const doubts = problems.join("; ").replaceAll("`", " "); // They may quote the page.
    return [doubts && `> **Check page ${index + 1}:** \`${doubts}\``, markdown];
  });
  if (pages.length < count) blocks.push(`> **Only ${pages.length} of ${count} pages were read.**`);
  return blocks.filter(Boolean).join("\n\n");
}

async function* transcribeRecording(turn, { model, signal }) {
  const file = asFile(onlyFile(turn, "transcribes recordings"));
  const fields = { model: model.id, file, prompt: turn.text.trim() };
  const start = performance.now();
  for await (const { delta, problems = [], time } of await transcribe(fields, signal)) {
    if (delta === undefined) continue; // The last event repeats the others.
    turn.answer += delta;
    turn.notes.push(...problems);
    turn.figures = { took: time - start };
    yield;
  }
}

function onlyFile({ files, model }, purpose) {
  if (files.length === 1) return files[0];
  const remedy = "Add a file, or choose another model to ask about the text.";
  throw new Error(`${model} ${purpose}, one at a time, and does not chat. ${remedy}`);
}

async function contentPart(file, detail) {
  const url = await dataUrl(file);
  if (file.kind === "image") return { type: "image_url", image_url: { url, detail } };
  if (file.kind === "video") return { type: "video_url", video_url: { url } };
  if (file.kind === "audio") return { type: "audio_url", audio_url: { url } };
  return { type: "file", file: { file_data: url, filename: file.name, detail } };
}

/** What the model did not get of a turn's files, whose reports are the last of the chat's. */
function omissions(files, media) {
  const names = files.flatMap(({ name, pages }) => Array(pages || 1).fill(name));
  return names.flatMap((name, place) => {
    const report = media.at(place - names.length);
    if (report?.omitted_audio) return `The model does not hear the soundtrack of ${name}.`;
    return report?.omitted_frames ? `The model sees only the first frame of ${name}.` : [];
  });
}

/** The server's own words are about the API's fields, which this page does not show. */
function tooMuch(model, files, maxTokens) {
  const remedies = [
    "shorten the message",
    files.length && "remove a file, set Image detail to Low",
    maxTokens && "lower Max tokens",
  ];
  const list = [...remedies.filter(Boolean), "or start a new chat"].join(", ");
  return `This is too much for the model's ${model.max_model_len} tokens: ${list}.`;
}

/** The server counts a chat's images from 0, with each page of a document as one. */
function withFileName(message, files) {
  const named = (wanted) => files.filter(({ kind }) => kind === wanted).map(({ name }) => name);
  const images = files.flatMap(({ name, pages }) => Array(pages).fill(name));
  const names = { image: images, video: named("video"), audio: named("audio") };
  const place =
    /^(?:messages\S*: )?(image|video|audio) (\d+)(?:(, page \d+) of the file .*?['"])?:/;
  return message.replace(place, (all, kind, n, page = "") =>
    names[kind][n] ? `${names[kind][n]}${page}:` : all,
  );
}
