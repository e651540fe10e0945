import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import spanledger_evals
from spanledger_evals import mockable

if TYPE_CHECKING:
    from decimal import Decimal


def test_mockable_accepts_annotation_that_is_undefined_at_runtime():
    @mockable
    def issue_refund(amount: Decimal) -> str:
        return f"refunded {amount}"

    assert issue_refund(5) == "refunded 5"


def test_mockable_imports_without_site_packages():
    script = "from spanledger_evals import mockable; print(mockable(lambda: 'called')())"
    source_root = Path(spanledger_evals.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-S", "-E", "-c", script], cwd=source_root, text=True)
    assert output == "called\n"
