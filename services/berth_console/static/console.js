// What every page does: stays live, says when contact is lost, and shows times on the reader's clock.

const contact = document.getElementById("contact");
const SILENCE_MS = 90_000;

export function sayContact(problem) {
  contact.textContent = problem ? `${problem}. This page may be out of date, and will recover by itself.` : "";
}

// Opens an event stream while the tab is in view, since a browser has only six connections for each host.
export function listen(address, handlers) {
  let source, timer;
  const reopenIn = (milliseconds, problem) => {
    clearTimeout(timer);
    timer = setTimeout(() => (problem && sayContact(problem), open()), milliseconds);
  };
  const close = () => (source?.close(), clearTimeout(timer));
  const all = { trouble: sayContact, "signed-out": () => location.reload(), ...handlers };
  function open() {
    close();
    if (document.hidden) return;
    source = new EventSource(address());
    reopenIn(SILENCE_MS, "The console is silent");
    for (const [name, handle] of Object.entries(all)) {
      source.addEventListener(name, (event) => {
        reopenIn(SILENCE_MS, "The console is silent");
        if (name !== "trouble") sayContact("");
        handle(JSON.parse(event.data));
      });
    }
    source.onerror = () => (source.close(), sayContact("There is no contact with the console"), reopenIn(2000));
  }
  const stop = new AbortController();
  document.addEventListener("visibilitychange", open, { signal: stop.signal });
  addEventListener("pagehide", close, { signal: stop.signal });
  open();
  return () => (stop.abort(), close());
}

// Changes only what differs, so that focus, selections and typing survive. Elements with an id are matched by it.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

function morphChildren(parent, fresh) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...parent.children]) {
    if (child.id && wanted.has(child.id)) byId.set(child.id, child);
    else if (child.id) child.remove();
  }
  let next = parent.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? byId.get(child.id) : next && !next.id && next.nodeName === child.nodeName && next;
    if (match) morph(match, child);
    if (match && match === next) next = next.nextSibling;
    else parent.insertBefore(match || child, next);
  }
  while (next) {
    const stale = next;
    next = next.nextSibling;
    stale.remove();
  }
}

const relative = new Intl.RelativeTimeFormat("en", { style: "short" });

function showTimes() {
  for (const element of document.querySelectorAll("time[datetime]")) {
    const time = new Date(element.dateTime);
    const seconds = (time - Date.now()) / 1000;
    const [unit, size] = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, n]) => Math.abs(seconds) >= n) ?? [];
    element.textContent = unit ? relative.format(Math.trunc(seconds / size), unit) : seconds > 5 ? "within a minute" : "just now";
    element.title = time.toLocaleString();
  }
}

const live = document.querySelector("[data-live]");
if (live) {
  listen(() => location.href, {
    update(html) {
      if (html === null) return;
      const fresh = document.createElement("template");
      fresh.innerHTML = html;
      morphChildren(live, fresh.content);
      showTimes();
      live.dispatchEvent(new Event("updated", { bubbles: true }));
    },
  });
}
showTimes();
setInterval(showTimes, 20_000);

if (document.querySelector("[data-retry]")) {
  sayContact("Berth does not answer");
  // It reloads only once, since a download leaves this page in place.
  const retry = async () => {
    const reply = await fetch(location.href).catch(() => null);
    reply?.body?.cancel();
    const answered = reply && reply.status !== 429 && reply.status < 502;
    if (!answered) return setTimeout(retry, 3000);
    sayContact("");
    location.reload();
  };
  setTimeout(retry, 3000);
}

const notice = document.cookie.match(/(?:^|; )berth-notice=([0-9a-f]+)/)?.[1];
if (notice) {
  document.cookie = "berth-notice=; max-age=0; path=/";
  document.getElementById("notice").textContent = decodeURIComponent(notice.replace(/../g, "%$&"));
}

addEventListener("beforeunload", () => document.body.classList.add("loading"));
addEventListener("pageshow", () => document.body.classList.remove("loading"));
