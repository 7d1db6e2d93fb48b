"""Our `kernels/` folder must not get in the way of Hugging Face's package of that name."""

import importlib.metadata

import pytest

from tests.support import ROOT, python


def test_transformers_models_import_from_the_repository_root():
    python("-c", "from transformers import DeepseekV3ForCausalLM, Qwen3MoeForCausalLM", cwd=ROOT)


def test_hugging_faces_kernels_is_the_one_imported():
    if "kernels" not in importlib.metadata.packages_distributions().get("kernels", []):
        pytest.skip("Hugging Face's kernels is not installed")
    found = python("-c", "import kernels; print(kernels.get_kernel.__module__)", cwd=ROOT)
    assert found.stdout.startswith("kernels.")
