"""On an untested TensorFlow or Keras, a missing private name is an error that says so."""

import ast
import pathlib
import re
import warnings

import keras
import pytest

from bigbird_ckpt.recompute.runtime import internals, versions

# Python's, those of `internals` itself, and one that only newer versions of Keras have.
NOT_NEEDED = {"_graph", "_assigned", "_bigbird_ckpt_gradients", "_quantization_type_owner"}


def test_the_installed_versions_have_every_name():
    assert versions.missing_names() == []


def test_every_private_attribute_and_module_of_internals_is_listed():
    nodes = list(ast.walk(ast.parse(pathlib.Path(internals.__file__).read_bytes())))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    methods = (x for node in nodes if isinstance(node, ast.ClassDef) for x in node.body)
    used |= {method.name for method in methods if isinstance(method, ast.FunctionDef)}
    listed = set(" ".join(versions.PRIVATE_NAMES.values()).split())
    assert {name for name in used if re.match("_[a-zA-Z]|TFE_", name)} - listed == NOT_NEEDED
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and re.match("keras|tensorflow", node.module):
            for alias in node.names:
                assert {node.module, f"{node.module}.{alias.name}"} & {*versions.PRIVATE_NAMES}


def test_the_package_declares_the_tested_range():
    declared = (pathlib.Path(__file__).parents[3] / "setup.py").read_text()
    assert all(f'"{versions.requirement(library)}"' in declared for library in versions.TESTED)
    with warnings.catch_warnings(action="error"):
        versions.check_versions()


def test_an_untested_version_warns_or_names_what_it_lacks(monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.99.0.dev1")
    with pytest.warns(UserWarning, match="not tested with keras 3.99"):
        versions.check_versions()
    for module, name in (("keras.src.layers.layer", "_renamed"), ("keras.src.moved", "name")):
        with monkeypatch.context() as patch:
            patch.setitem(versions.PRIVATE_NAMES, module, name)
            with pytest.raises(ImportError, match=f"name {module}.* is missing.*keras>=3.13"):
                versions.check_versions()
