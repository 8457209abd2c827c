import os
from unittest.mock import patch

from plantmodels.common.threads import get_wait_variables, limit_spin_waiting


def test_user_setting_leaves_its_whole_runtime_unchanged():
    with patch.dict(os.environ, {"OMP_WAIT_POLICY": "ACTIVE"}, clear=True):
        limit_spin_waiting()
        variables = get_wait_variables()
    assert variables["OMP_WAIT_POLICY"] == "ACTIVE"
    assert "GOMP_SPINCOUNT" not in variables  # it would override the policy
    assert variables["OPENBLAS_THREAD_TIMEOUT"] == "4"
