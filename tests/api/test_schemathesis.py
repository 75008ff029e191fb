import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = (
    "not_a_server_error,status_code_conformance,"
    "content_type_conformance,response_schema_conformance"
)


@pytest.mark.slow
def test_generated_requests_get_no_5xx_and_no_reply_outside_the_schema(api, tmp_path):
    # This API has no dispatcher, so /readyz is rightly 503 and an event stream never ends.
    # tests/acceptance covers those two on a whole service.
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json"),
        *("--checks", CHECKS, "--seed", "1", "--max-examples", "25", "--no-color"),
        *("--phases", "examples,fuzzing,stateful", "--suppress-health-check", "all"),
        *("--exclude-path-regex", "/readyz|/events"),
    ]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout[-6000:]
    assert "Traceback" not in api.command.log
