"""Running the gateway's commands."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

import access
import configuration
import status
from configuration import ACCESS, CONFIG, Files, Setup
from folders import read_folder, write_file, write_folder
from problems import Problem

# Longer than `grant` waits for a controller.
TIMEOUT_SECONDS = 300
HISTORY_VERSION = 1

# A credential, as `credentials --json` lists it.
Record = dict[str, Any]
Result = subprocess.CompletedProcess[str]
# Takes a command and its standard input.
Runner = Callable[[Sequence[str], str], Result]


def run_process(command: Sequence[str], stdin: str) -> Result:
    try:
        return subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 126, "", f"cannot run {command[0]}: {error.strerror}")
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, 124, "", f"{command[0]} took over {TIMEOUT_SECONDS} s")


def failure(result: Result) -> Problem:
    """Never from standard output, which may hold a credential."""
    return Problem(result.stderr.strip().removeprefix("error: ") or f"{result.args[0]} ended with {result.returncode}")


@dataclass(frozen=True)
class Program:
    """One binary, with the configuration in one folder."""

    binary: Path
    folder: Path
    runner: Runner
    # The `by` of what its commands record.
    operator: str = ""

    def run(self, command: str, *arguments: str, stdin: str = "") -> Result:
        environment = ["env", f"CMR_GATEWAY_OPERATOR={self.operator}"] if self.operator else []
        line = [*environment, str(self.binary), command, f"--config={self.folder / CONFIG}", *arguments]
        return self.runner(line, stdin)

    def must(self, command: str, *arguments: str, stdin: str = "") -> Result:
        result = self.run(command, *arguments, stdin=stdin)
        if result.returncode != 0:
            raise failure(result)
        return result

    def is_gateway(self) -> bool:
        return self.runner([str(self.binary), "--version"], "").stdout.startswith("cmr-gateway ")

    def fits_charm(self) -> bool:
        """One without `reload` does not work with the charm's systemd files, and may refuse its access file."""
        return "reload" in self.runner([str(self.binary), "reload", "--help"], "").stdout

    def credentials(self) -> list[Record]:
        records: list[Record] = json.loads(self.must("credentials", "--json").stdout)["credentials"]
        return records

    def status(self) -> status.Status | None:
        output = self.run("status", "--json").stdout
        return status.read(json.loads(output)) if output else None

    def check(self, setup: Setup, access_file: str) -> None:
        with self._trial(setup, access_file) as trial:
            result = trial.run("check", "--json")
            if result.returncode != 0 and not result.stdout:
                raise failure(result)
            if result.returncode != 0:
                raise Problem(configuration.first_mistake(setup.config, json.loads(result.stdout)["errors"]))

    def check_keys(self, keys: Files) -> None:
        # To `check`, a missing key is only a warning.
        self.on_keys(keys, "token")

    def on_keys(self, keys: Files, command: str, *arguments: str) -> Files:
        """Runs a command on a copy of the keys, and returns what it made of them."""
        with self.copy(keys) as trial:
            trial.must(command, *arguments)
            return trial.keys()

    def keys(self) -> Files:
        return configuration.only_keys(read_folder(self.folder / "keys"))

    @contextmanager
    def copy(
        self, keys: Files, config: str = "", values: Mapping[str, str] | None = None, records: Sequence[Record] = ()
    ) -> Iterator["Program"]:
        """A folder with these keys, revocations and records. With port 0, its commands ask no running gateway."""
        tables = {name: {"uuid": uuid} for name, uuid in configuration.controllers(config).items()}
        bare = tomli_w.dumps({"access_file": ACCESS, "admin": {"listen": "127.0.0.1:0"}, "controllers": tables})
        with self._trial(Setup(bare, keys=keys), access.render(values or {}, bare)) as trial:
            history = {"version": HISTORY_VERSION, "credentials": records}
            write_file(trial.folder / "state/credentials.json", json.dumps(history).encode())
            yield trial

    @contextmanager
    def _trial(self, setup: Setup, access_file: str) -> Iterator["Program"]:
        with tempfile.TemporaryDirectory(prefix="cmr-gateway-") as name:
            folder = Path(name)
            write_folder(folder / "keys", setup.keys)
            write_folder(folder / "files", setup.files)
            write_file(folder / ACCESS, access_file.encode())
            write_file(folder / CONFIG, setup.config.encode())
            try:
                yield replace(self, folder=folder)
            except Problem as problem:
                raise Problem(str(problem).replace(f"{folder}/", "")) from None
