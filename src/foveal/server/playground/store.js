// The chats, in the browser's database. Its other storage is too small for one photo.
// A chat is {id, time, turns, attached}. Each of its files is written once, as a record of its own.

export const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
export const newChat = () => ({ id: newId(), turns: [], attached: [] });
export const filesOf = (chat) => [...chat.turns.flatMap((turn) => turn.files), ...chat.attached];

const THIS_TAB = newId();

const database = (async () => {
  const request = indexedDB.open("foveal", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("files");
    const chats = request.result.createObjectStore("chats", { keyPath: "id" });
    chats.createIndex("list", ["time", "title"]);
  };
  return result(request);
})();

/** Another tab may have changed the chat since this one opened it. This one then gets a new id. */
export function saveChat(chat) {
  return transact("readwrite", async (chats, files) => {
    const { id } = chat;
    const old = await result(chats.get(id));
    if (old && old.tab !== THIS_TAB && old.time !== chat.time && id === chat.id) chat.id = newId();

    const unwanted = new Set((await result(files.getAllKeys(within(chat.id)))).map(([, id]) => id));
    const ids = (list) => list.filter((file) => file.kind).map((file) => file.id);
    const own = filesOf(chat).filter((file) => file.kind);
    for (const file of own) if (!unwanted.delete(file.id)) files.put(file, [chat.id, file.id]);
    for (const id of unwanted) files.delete([chat.id, id]);

    const title = (chat.turns[0]?.text.trim() || own[0]?.name)?.slice(0, 200);
    const turns = chat.turns.map((turn) => ({ ...turn, files: ids(turn.files) }));
    const record = { id: chat.id, title, turns, attached: ids(chat.attached) };
    if (title) chats.put({ ...record, time: Date.now(), tab: THIS_TAB });
    else chats.delete(chat.id);
  });
}

export function loadChat(id) {
  return transact("readonly", async (chats, files) => {
    const chat = await result(chats.get(id));
    if (!chat) return newChat();
    const own = await result(files.getAll(within(id)));
    const found = (ids) => ids.map((id) => own.find((file) => file.id === id));
    const turns = chat.turns.map((turn) => ({ ...turn, files: found(turn.files) }));
    return { id, time: chat.time, turns, attached: found(chat.attached) };
  });
}

export function deleteChat(id) {
  return transact("readwrite", (chats, files) => {
    chats.delete(id);
    files.delete(within(id));
  });
}

/** Each chat's {id, time, title}, the latest first. It reads only the index. */
export function listChats() {
  return transact("readonly", async (chats) => {
    const request = chats.index("list").openKeyCursor(null, "prev");
    const list = [];
    for (let cursor; (cursor = await result(request)); cursor.continue()) {
      list.push({ id: cursor.primaryKey, time: cursor.key[0], title: cursor.key[1] });
    }
    return list;
  });
}

/** The keys of a chat's files. An array sorts after any string. */
const within = (id) => IDBKeyRange.bound([id], [id, []]);

async function transact(mode, work) {
  const transaction = (await database).transaction(["chats", "files"], mode);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const stores = ["chats", "files"].map((name) => transaction.objectStore(name));
  return (await Promise.all([work(...stores), ended]))[0];
}

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}
