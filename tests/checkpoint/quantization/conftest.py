from functools import cache

import pytest

from tests import quantized


@pytest.fixture(scope="session")
def aligned(tmp_path_factory):
    """`aligned(family)` is the folder of a dense model whose widths can be cut into groups."""
    return cache(
        lambda family: quantized.make_aligned_model(tmp_path_factory.mktemp(family), family)
    )


@pytest.fixture(scope="session")
def pair(aligned, tmp_path_factory):
    """`pair(scheme, family)` is a quantised checkpoint and its twin. A fixture has its family."""

    @cache
    def make(scheme, family="llama", **options):
        root = tmp_path_factory.mktemp(scheme)
        if scheme in quantized.FIXTURES:
            return quantized.load_fixture(scheme, root)
        return quantized.quantize(aligned(family), root, scheme, **options)

    return make
