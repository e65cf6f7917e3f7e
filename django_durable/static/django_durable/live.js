// <durable-live src="...">, as the durable_live tag renders it. What a run emits is only ever added as text.
"use strict";
customElements.get("durable-live") || customElements.define("durable-live", class extends HTMLElement {
  #source = null;
  #timer = null;
  #after = 0;
  #isOver = false;
  #state = null;
  // By a chunk's `step`, the element that has its text.
  #steps = new Map();

  connectedCallback() {
    document.addEventListener("visibilitychange", this.#adjust);
    this.#adjust();
  }

  disconnectedCallback() {
    document.removeEventListener("visibilitychange", this.#adjust);
    this.#adjust();
  }

  // Over HTTP/1.1 a browser has six connections to a site, so a tab that is out of sight gives its own back.
  #adjust = () => {
    clearTimeout(this.#timer);
    this.#source?.close();
    if (this.isConnected && !document.hidden && !this.#isOver) this.#open();
  };

  #open() {
    const url = new URL(this.getAttribute("src"), document.baseURI);
    if (this.#after) url.searchParams.set("after", this.#after);
    const source = this.#source = new EventSource(url);
    const on = (name, show) => source.addEventListener(name, (event) => {
      if (name === "status") {
        // Every response begins with the status, and under WSGI there are several a second.
        if (event.data === this.#state) return;
        this.#state = event.data;
      }
      const detail = JSON.parse(event.data);
      show(detail);
      this.dispatchEvent(new CustomEvent(`durable:${name}`, { detail, bubbles: true }));
    });
    on("status", (state) => this.#showState(state));
    on("chunk", (chunk) => this.#showChunk(chunk));
    on("end", () => this.#stop());
    // The browser mends a dropped connection itself, but gives up at any status other than 200.
    source.onerror = () => source.readyState === EventSource.CLOSED && this.#recover(url);
  }

  async #recover(url) {
    const answer = await fetch(url, { method: "HEAD" }).catch(() => null);
    if (answer?.status === 404) {
      this.#stop();
      this.#part("stale")?.removeAttribute("hidden");
    } else {
      this.#timer = setTimeout(this.#adjust, 1000 + 2000 * Math.random());
    }
  }

  #stop() {
    this.#isOver = true;
    this.#adjust();
  }

  // A site's own template may leave any of them out.
  #part(name) {
    return this.querySelector(`.durable-live-${name}`);
  }

  #showState({ status, progress }) {
    const label = this.#part("status"), meter = this.#part("progress");
    // A screen reader would announce the same word again.
    if (label && status !== this.dataset.status) label.textContent = label.dataset[status] ?? status;
    this.dataset.status = status;
    if (!meter) return;
    meter.hidden = !progress;
    if (progress) {
      const [done, total] = progress;
      Object.assign(meter.querySelector("progress"), { max: total || 1, value: done });
      meter.querySelector("span").textContent = `${done} / ${total}`;
    }
  }

  #showChunk({ id, step, name, kind, data }) {
    // A copy of the element, such as htmx or Turbo restores, comes with text that is now sent again.
    if (!this.#after) this.#part("text")?.replaceChildren();
    this.#after = id;
    if (kind === "reset") {
      this.#steps.get(step)?.remove();
      this.#steps.delete(step);
    } else if (typeof data === "string") {
      if (!this.#steps.has(step)) {
        const block = document.createElement("div");
        block.dataset.name = name;
        this.#steps.set(step, block);
        this.#part("text")?.append(block);
      }
      const block = this.#steps.get(step);
      // Few nodes, and none so long that adding to it is slow.
      block.lastChild?.length < 4096 ? block.lastChild.appendData(data) : block.append(data);
    }
  }
});
