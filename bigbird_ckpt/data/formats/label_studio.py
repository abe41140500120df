"""Label Studio's full JSON export, in which a task holds its `data` and its `annotations`."""

import dataclasses
from typing import Any

from bigbird_ckpt.data.records import Record


def flattened(task: Record) -> Record:
    """Returns a task as its data and its `spans`. Any other record is returned as it is.

    Raises:
        ValueError: If nobody annotated the task, or if its annotators disagree.
    """
    fields = dict(task.fields)
    data, annotations = fields.get("data"), fields.get("annotations")
    if not (isinstance(data, dict) and isinstance(annotations, list)):
        return task
    try:
        versions = [_spans(x) for x in annotations if not x.get("was_cancelled")]
    except (AttributeError, KeyError, TypeError) as error:
        raise task.error("'annotations' is not as Label Studio exports it.") from error
    if not versions:
        raise task.error("the task has no annotation; annotate it, or leave it out of the export.")
    if any(version != versions[0] for version in versions):
        raise task.error("the task has several annotations that differ; keep one.")
    return dataclasses.replace(task, fields=[*data.items(), ("spans", versions[0])])


def _spans(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    spans = (x["value"] for x in annotation["result"] if "labels" in x.get("value", ()))
    return sorted(spans, key=lambda span: span["start"])
