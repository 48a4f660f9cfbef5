const SPAN_MS = 4000; // replicas report a few times a second, so a rate over one poll would flicker

/** Turns the replicas' running totals of output tokens into each tenant's rate. */
export class Throughput {
  #readings = [];

  /** Returns a Map from tenant to tokens a second. */
  update(replicas, now) {
    const totals = new Map(replicas.map((state) => [state.replica, new Map(Object.entries(state.output_tokens))]));
    this.#readings.push({ now, totals });
    while (this.#readings.length > 2 && now - this.#readings[1].now >= SPAN_MS) this.#readings.shift();

    const first = this.#readings[0];
    const rates = new Map();
    for (const [replica, byTenant] of totals) {
      // Replica by replica, so that one that comes or goes is no jump in the total.
      const before = first.totals.get(replica);
      if (!before) continue;
      for (const [tenant, tokens] of byTenant) {
        const gained = tokens - (before.get(tenant) ?? 0);
        if (gained > 0) rates.set(tenant, (rates.get(tenant) ?? 0) + (1000 * gained) / (now - first.now));
      }
    }
    return rates;
  }
}
