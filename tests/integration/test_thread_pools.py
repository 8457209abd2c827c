import os
import subprocess
import sys

from plantmodels.common.threads import get_wait_variables

# Prints the median CPU time of an idle period after each library's parallel operation.
IDLE_TIME_PROGRAM = """
import time
import plantlab.cli
import faiss, numpy as np, torch
matrix = np.ones((300, 300), np.float32)
tensor = torch.ones(10**6)
for operation in (lambda: matrix @ matrix, tensor.sin, lambda: faiss.knn(matrix, matrix, 1)):
    idle_cpu_seconds = []
    for _ in range(9):
        operation()
        start = time.process_time()
        time.sleep(0.02)
        idle_cpu_seconds.append(time.process_time() - start)
    print(sorted(idle_cpu_seconds)[4])
"""


def test_cli_sets_wait_variables_before_native_pools_load():
    variables = {key: value for key, value in os.environ.items() if key not in get_wait_variables()}
    output = subprocess.check_output(
        [sys.executable, "-c", IDLE_TIME_PROGRAM],
        env=variables | {"OMP_NUM_THREADS": "2"},
        text=True,
    )
    assert max(map(float, output.split())) < 0.001
