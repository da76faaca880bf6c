import pytest
import torch
from sklearn import metrics

from fedens.data.rows import Task
from fedens.federation.scores import basic_sums, class_sums, exact_scores, score_histograms, scores
from fedens.strategies.tally import Tally


def sample(classes):
    generator = torch.Generator().manual_seed(classes)
    y = torch.randint(classes * 3, (500,), generator=generator).clamp_max(classes - 1)
    logits = torch.randn(500, classes, generator=generator) + torch.eye(classes)[y]
    return Task("classification", (1,), (classes,)), logits.round(decimals=1), y


def reference(logits, y):
    probabilities, predicted = logits.double().softmax(dim=1), logits.argmax(dim=1)
    ranking = probabilities[:, 1] if logits.shape[1] == 2 else probabilities
    return {
        "loss": metrics.log_loss(y, probabilities),
        "accuracy": metrics.accuracy_score(y, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
        "macro_f1": metrics.f1_score(y, predicted, average="macro"),
        "auroc": metrics.roc_auc_score(y, ranking, multi_class="ovr"),
    }


@pytest.mark.parametrize("classes", [2, 5])
def test_scores_agree_with_scikit_learn(classes):
    task, logits, y = sample(classes)
    expected = reference(logits, y) | {"rows": 500}
    assert exact_scores(task, logits, y) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("classes", [2, 5])
def test_sums_over_clients_give_the_scores_of_the_pooled_rows(classes):
    task, logits, y = sample(classes)
    clients = zip(logits.split(7), y.split(7), strict=True)
    parts = (basic_sums(task, *own) | class_sums(*own) | score_histograms(*own) for own in clients)
    merged = Tally.merge(Tally(sums) for sums in parts)
    assert scores(merged.sums) == pytest.approx(reference(logits, y), abs=1e-3)


def test_auroc_is_undefined_for_one_class():
    task, logits, y = sample(2)
    assert exact_scores(task, logits[y == 1], y[y == 1])["auroc"] is None


def test_scores_by_class_are_null_once_a_class_is_withheld():
    task, logits, y = sample(5)
    rarest = int(y.bincount().min())
    assert exact_scores(task, logits, y, rarest) == exact_scores(task, logits, y)
    withheld = exact_scores(task, logits, y, rarest + 1)
    assert withheld["accuracy"] == pytest.approx(reference(logits, y)["accuracy"])
    assert withheld["balanced_accuracy"] is withheld["macro_f1"] is withheld["auroc"] is None
