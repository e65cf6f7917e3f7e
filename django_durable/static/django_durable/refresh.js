// Keeps a run's page in the admin up to date until the run ends. It asks for the page again, and changes only what
// differs, so that an open traceback, a selection and the focus stay as they are.
"use strict";
(() => {
  const PAUSE = 1000;
  // While a button's request is under way, a refresh would take the message that is meant for the next page.
  let isLeaving = false;
  document.addEventListener("submit", () => { isLeaving = true; });
  addEventListener("pageshow", () => { isLeaving = false; });

  const purposeOf = (node) => node.outerHTML.replace(/name="csrfmiddlewaretoken" value="[^"]*"/g, "");

  function patch(old, fresh) {
    if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) {
      old.replaceWith(fresh);
    } else if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else if (old.matches("a, form")) {
      // Whole, so that a click that began on one button cannot end on another.
      if (purposeOf(old) !== purposeOf(fresh)) old.replaceWith(fresh);
    } else {
      for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
        const value = fresh.getAttribute(name);
        if (name === "open" || value === old.getAttribute(name)) continue;
        value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
      }
      const olds = [...old.childNodes], freshes = [...fresh.childNodes];
      const wasAtEnd = old.scrollTop > 0 && old.scrollHeight - old.scrollTop - old.clientHeight < 2;
      freshes.forEach((node, place) => olds[place] ? patch(olds[place], node) : old.append(node));
      olds.slice(freshes.length).forEach((node) => node.remove());
      if (wasAtEnd) old.scrollTop = old.scrollHeight;
    }
  }

  // Returns whether to go on.
  async function refresh() {
    const answer = await fetch(location.href, { redirect: "manual" }).catch(() => null);
    if (!answer || answer.status >= 500) return true;
    // The run is gone, or the user may no longer see it.
    if (!answer.ok) return false;
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    const goesOn = page.getElementById("durable-refresh") !== null;
    if (!isLeaving) patch(document.getElementById("content-main"), page.getElementById("content-main"));
    return goesOn;
  }

  async function round() {
    const began = performance.now();
    const goesOn = document.hidden || isLeaving || await refresh().catch(() => true);
    // A page that is slow to make is asked for less often.
    if (goesOn) setTimeout(round, Math.max(PAUSE, 4 * (performance.now() - began)));
  }

  setTimeout(round, PAUSE);
})();
