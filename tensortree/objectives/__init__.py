"""What training minimizes, and the metrics that it reports."""

from tensortree.objectives.metric_set import create_metric
from tensortree.objectives.metrics import DatasetMetric, Metric

__all__ = ["DatasetMetric", "Metric", "create_metric"]
