"""mmrotate's validation, whose detections carry their scores as a sixth column."""

from multiprocessing import dummy

import pytest
import torch

pytestmark = pytest.mark.slow


def test_the_dota_metric(ops, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("mmdet"), "__version__", "3.0.0")  # mmrotate insists.
    evaluation = pytest.importorskip("mmrotate.evaluation")
    # Threads replace its four spawned workers, each of which would import everything again.
    monkeypatch.setattr(evaluation.functional.mean_ap, "get_context", lambda method: dummy)

    truth = torch.tensor([[50, 50, 40, 10, 0.7], [150, 80, 30, 12, -0.4], [90, 200, 60, 20, 0]])
    found = torch.cat([truth + 0.05, truth[:1] * torch.tensor([1, 1, 1, 1, -1])])
    sample = {
        "img_id": "P0001",
        "gt_instances": {"bboxes": truth, "labels": torch.tensor([0, 1, 1])},
        "ignored_instances": {"bboxes": truth[:0], "labels": torch.zeros(0, dtype=torch.long)},
        "pred_instances": {
            "bboxes": found,
            "scores": torch.tensor([0.8, 0.7, 0.6, 0.9]),
            "labels": torch.tensor([0, 1, 1, 0]),
        },
    }
    metric = evaluation.DOTAMetric()
    metric.dataset_meta = {"classes": ("plane", "ship", "harbor")}
    metric.process({}, [sample])
    # The best plane is turned the wrong way, which halves that class's precision.
    assert metric.evaluate(1)["dota/mAP"] == pytest.approx((0.5 + 1) / 2)
