"""Compiling a stranger's template, which Jinja does not make safe."""

import subprocess
import sys

import pytest

from lora_serve.errors import AdapterError
from lora_serve.sandbox.templates import check_template


def test_a_template_may_use_what_transformers_adds():
    check_template(
        "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}"
    )


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        pytest.param("fine\n{% for %}", "broken at line 2", id="syntax"),
        pytest.param("{{ x | no_such_filter }}", "no_such_filter", id="filter"),
        pytest.param(
            "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "cannot be compiled", id="nesting"
        ),
        pytest.param("x" * 300_000, "limit of 262144 characters", id="length"),
        pytest.param(["a list"], "not text", id="type"),
        pytest.param("{{ 'x' * 300000000 }}", "512 MiB of memory", id="memory"),
        pytest.param("{{ 9**999999999 }}", "3 s of CPU time", id="time", marks=pytest.mark.slow),
    ],
)
def test_refusals(template, reason):
    with pytest.raises(AdapterError, match=reason):
        check_template(template)
    check_template("{{ messages }}")


def test_the_caller_imports_neither_torch_nor_transformers():
    script = (
        "import sys; from lora_serve.sandbox.templates import check_template;"
        "check_template('{{ x }}');"
        "assert not {'torch', 'transformers', 'jinja2'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
