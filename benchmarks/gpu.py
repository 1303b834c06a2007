"""All that one NVIDIA GPU of 80 GB can show, in under 9 minutes. It installs nothing."""

import importlib.util
import subprocess
import sys

# Each part has a process, so that it has the GPU to itself, and a limit in seconds.
_TESTS = ["pytest", "-q", "--gpu", "-n", "4", "-m", "one_device"]
_PARTS = {
    "tests": ([*_TESTS, "tests/rewrites", "tests/compiler", "tests/serving"], 140),
    "processes": (["autopar.launch", "--nproc", "4", "-m", "tests.runtime.scripts.meshes"], 200),
    "kernels": (["benchmarks.gpu_parts", "kernels"], 40),
    "step": (["benchmarks.gpu_parts", "step"], 70),
    "rates": (["benchmarks.rates"], 55),
}


def _outcome(command: list[str], seconds: int) -> str:
    if not importlib.util.find_spec(command[0].partition(".")[0]):
        return f"skipped, since {command[0]} is not installed"
    try:
        code = subprocess.run([sys.executable, "-m", *command], timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        return f"failed: stopped after {seconds} s"
    return f"failed with status {code}" if code else "done"


def main() -> None:
    # This process must leave the GPU's memory to the others, so another one asks.
    question = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    answer = subprocess.run(question, capture_output=True, text=True)
    if answer.stdout.split()[-1:] != ["gpu"]:
        why = (
            answer.stderr.strip().splitlines()[-1]
            if answer.returncode
            else f"it runs on {answer.stdout.strip()}"
        )
        print(f"JAX has no GPU here ({why}). Nothing was measured.")
        print(f'With an NVIDIA GPU, {sys.executable} needs: pip install "jax[cuda12]" -e ".[test]"')
        return
    outcomes = {name: _outcome(*how) for name, how in _PARTS.items()}
    print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome.startswith("failed") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
