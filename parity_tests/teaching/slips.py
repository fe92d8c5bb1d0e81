"""Likely mistakes in each exercise: an edit of its solution, and what the marking must say."""

SIZE = "sum(len(y) for x, y in batches)"
CLIENT = "        for batches in cohort:\n"
START = "            w = server_w\n"
RESET = "            m = 0  # a client keeps nothing between rounds\n"

SLIPS = {
    "01": [(" / bias_delta[label]", "", "off by"), ("argmin", "argmax", "negative")],
    "02": [("sum", "mean", "off by")],
    "03": [("+=", "=", "overlap")],
    "04": [
        (", weights=sizes", "", "unweighted-mean"),
        (SIZE, "len(batches)", "weighted-by-batches"),
        (CLIENT + START, "        w = server_w\n" + CLIENT, "clients-chained"),
        ("server_w - np.average", "server_w + np.average", "update-scaled"),
        ("gradient(w, ", "gradient(server_w, ", "stale-gradients"),
        ("        yield", "    yield", "expected the weights of 3 rounds"),
    ],
    "05": [(CLIENT + START + RESET, "        m = 0\n" + CLIENT + START, "optimizer-state-kept")],
    "06": [("central_rate / client_rate", "client_rate / central_rate", "off by")],
    "07": [("deltas / steps", "deltas", "w ends at 0.987"), (", weights=sizes", "", "ends at 0.")],
    "08": [("(w - server_w)", "(server_w - w)", "proximal-sign")],
    "09": [("rate = 0.1", "rate = 0.12", "schedule-shifted")],
    "10": [("median", "mean", "factor -20")],
    "11": [("0.5**round", "0.5 ** (round + 1)", "schedule-shifted")],
    "12": [
        ("+ noise) / len(deltas)", ") / len(deltas) + noise", "noise-scaled"),
        ("z * clip", "z", "noise-scaled"),
        ("rng.normal", "np.random.default_rng(1).normal", "noise-reused"),
        (
            "deltas * clip / np.maximum(lengths, clip)",
            "deltas.clip(-clip, clip)",
            "update-clipping",
        ),
        ("np.maximum(lengths, clip)", "lengths", "update-clipping"),
    ],
}
