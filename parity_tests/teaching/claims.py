"""What each lesson's prose says, in the lesson's own variables."""

CLAIMS = {
    "01": [
        "scores['federated'] > 2 * scores['the best client, alone']",
        "scores['federated'] > 0.9 * scores['all data in one place']",
        "np.flatnonzero(bias_delta < 0).tolist() == [private.y[0]]",
        "np.allclose(kernel_delta, np.outer(private.x[0], bias_delta))",
        "exact >= 2",
    ],
    "02": [
        "abs(loss(kernel, bias) - 2.30) < 0.05",
        "abs(slope - dkernel[20, 3]) < 1e-8",
        "abs(fall / forecast - 1) < 0.05",
        "losses[-1] > losses.min() and gap < 1e-15",
    ],
    "03": [
        "(convolve(image, kernel)[:, :3] < 0).all() and (convolve(image, kernel)[:, 3:] > 0).all()",
        "np.abs(dkernel - measured).max() < 1e-8",
        "max(forward_gap, gradient_gap, gap) < 1e-14",
    ],
    "04": ["yours == engine and engine[-1] > 0.8"],
    "05": ["gap < 1e-15", "0.5 < reach < 0.6", "momentum_gaps[1] < 1e-15 < 0.1 < momentum_gaps[2]"],
    "06": [
        "max(gaps.values()) < 1e-14",
        "two_steps['one digit each'] > 20 * two_steps['equal random shares']",
        "all(95 < values[1] / values[0] < 105 for values in by_rate.values())",
        "min(minibatch_gaps.values()) > 0.1",
    ],
    "07": [
        "scores['examples'][0] < scores['uniform'][0]",
        "scores['uniform'][1] < scores['examples'][1]",
        "scores['examples'][2] > scores['uniform'][2] + 0.05",
        "changes['examples'] < 1e-14 and changes['uniform'] > 0.1",
        "np.allclose([ends['examples', None], ends['uniform', None]], [0.9, 0.5], atol=0.005)",
        "np.allclose([ends['examples', 10], ends['uniform', 10]], [810 / 820, 0.9], atol=0.01)",
        "np.isclose(settled, 0.9)",
    ],
    "08": [
        "left['skewed'] < 0.5 < 0.8 < left['random']",
        "runs['skewed'][1][-1] > 3 * runs['random'][1][-1]",
        "(lead := np.subtract(runs['skewed'], runs['random'])[:, -1])[0] < lead[1] / 2",
        "moves[0] > moves[0.05] > moves[0.5]",
        "late[10, 0] < late[10, 0.05] < late[10, 0.5]",
        "late[2, 0.05] < min(late[2, 0], late[2, 0.5])",
    ],
    "09": [
        "last['small'].min() > 3 * max(last['large'].min(), last['decayed'].max())",
        "np.ptp(last['large']) > 10 * np.ptp(last['decayed'])",
        "np.ptp(rates) == 0 and np.ptp(losses[-10:]) > 10 * np.ptp(last['decayed'])",
    ],
    "10": [
        "spoiled[-1] < 0.2 and honest[-1] > 0.8",
        "result.dropped == (0,) and 1.5 < min(lengths) < max(lengths) < 2.1",
        "min(run[-1] for run in clipped.values()) > honest[-1] - 0.05",
    ],
    "11": [
        "test_loss(suspect[-1]) < test_loss(engine[-1])",
        "accuracy(engine[-1], test) > 2 * accuracy(loaded, test)",
        "report.kinds == ['clients-chained'] and transfer.kinds == ['reshaped']",
    ],
    "12": [
        "likeness[0] > 0.9999 and likeness[1] < 0.5",
        "all(accuracies[0] > accuracies[-1] + 0.1 for accuracies in scores.values())",
        "scores[300][2] > scores[30][2] + 0.1",
        "report.kinds == ['update-clipping']",
        "abs(noise.std() / due - 1) < 0.05",
    ],
}
