"""The base of the models that put a task's head on a `BertModel`."""

from collections.abc import Mapping
from typing import Any

from bigbird_ckpt.config.model import saved_params
from bigbird_ckpt.core.modeling import BertModel
from bigbird_ckpt.layers.base import ScopedLayer


class TaskModel(ScopedLayer):
    """Holds the encoder as `bert`, in the model's own dtype policy.

    No head reads the output at padded positions, so the encoder skips them.
    """

    def __init__(self, params: Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.params = dict(params)
        self.bert = BertModel({**params, "skip_padding": True}, dtype=self.dtype_policy)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "params": saved_params(self.params)}
