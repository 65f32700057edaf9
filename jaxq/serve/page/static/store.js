// All chats, kept in IndexedDB, which has room for pictures. Tabs tell each other what they change.

import {newChat} from "./chat.js";
import {announce} from "./dom.js";
import {settings} from "./settings.js";

/** It sends "change" whenever there is something new to show. */
export const store = Object.assign(new EventTarget(), {
  chats: new Map(),
  current: newChat(settings.system),
  /** For each chat that a reply is being made in, by id: {controller, question, reply, draws}. */
  running: new Map(),
});

const otherTabs = new BroadcastChannel("jaxq-chats");
const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("jaxq", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("chats", {keyPath: "id"});
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact(mode, work) {
  try {
    const transaction = (await database).transaction("chats", mode);
    const request = work(transaction.objectStore("chats"));
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    announce(`The browser cannot keep this chat (${error?.name}). Export it to keep it.`, {isError: true});
  }
}

export const changed = () => store.dispatchEvent(new Event("change"));

export async function save(chat) {
  changed();
  if (!store.chats.has(chat.id)) return;
  await transact("readwrite", chats => chats.put(chat));
  otherTabs.postMessage(chat.id);
}

/** A new chat is listed once it has a message. */
export function keep(chat) {
  store.chats.set(chat.id, chat);
  if (chat === store.current) history.replaceState(null, "", `#${chat.id}`);
}

export async function removeChat(chat) {
  forget(chat.id);
  await transact("readwrite", chats => chats.delete(chat.id));
  otherTabs.postMessage(chat.id);
}

function forget(id) {
  store.running.get(id)?.controller.abort();
  store.chats.delete(id);
  if (store.current.id === id) open(null);
  changed();
}

/** Shows the chat with this id, or else a new one. The address names it, so a reload comes back to it. */
export function open(id) {
  store.current = store.chats.get(id) ?? newChat(settings.system);
  history.replaceState(null, "", store.chats.has(id) ? `#${id}` : location.pathname);
  changed();
}

export async function loadChats() {
  for (const chat of await transact("readonly", chats => chats.getAll()) ?? []) store.chats.set(chat.id, chat);
  const follow = () => open(location.hash.slice(1));
  addEventListener("hashchange", follow);
  follow();
}

otherTabs.onmessage = async ({data: id}) => {
  const chat = await transact("readonly", chats => chats.get(id));
  if (!chat) return forget(id);
  if (store.running.has(id)) return;
  store.chats.set(id, Object.assign(store.chats.get(id) ?? {}, chat));
  changed();
};
