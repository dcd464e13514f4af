"""Stands in for systemd on one machine, which is a root folder and a network namespace.

It takes the commands, user and environment from the installed service file, and applies none of its sandbox.
"""

import subprocess

from program import run_process


class Supervisor:
    def __init__(self, root, namespace):
        self.root, self.inside = root, ["nsenter", f"--net=/run/netns/{namespace}"]
        self.process, self.loaded, self.enabled = None, None, False
        self.starts = self.reloads = 0
        self.log = root / "journal"
        self.log.touch()
        self.commands = []

    def run(self, command, stdin):
        """The charm's way of running any command."""
        self.commands.append(command)
        match command:
            case ["systemctl", *arguments]:
                return subprocess.CompletedProcess(command, 0 if self.systemctl(*arguments) else 1, "", "")
            case ["journalctl", *_]:
                return subprocess.CompletedProcess(command, 0, self.log.read_text(), "")
            case ["systemd-sysusers", name]:
                return run_process([command[0], f"--root={self.root}", name], stdin)
            case ["systemd-tmpfiles", *arguments]:
                result = run_process([command[0], f"--root={self.root}", *arguments], stdin)
                # This link would lead out of the root folder.
                state = self.root / "etc/cmr-gateway/state"
                state.unlink()
                state.symlink_to(self.root / "var/cache/cmr-gateway")
                return result
        return run_process([*self.inside, *command], stdin)

    def systemctl(self, *arguments):
        match arguments:
            case ["daemon-reload"]:
                file = self.root / "etc/systemd/system/cmr-gateway.service"
                self.loaded = file.read_text() if file.exists() else None
            case ["is-active", "cmr-gateway.service"]:
                return self.is_active()
            case ["enable", "cmr-gateway.service"]:
                self.enabled = True
            case ["disable", "--now", "cmr-gateway.service"]:
                self.enabled = False
                self.stop()
            case ["restart", "cmr-gateway.service"]:
                self.stop()
                self.start()
            case ["reload", "cmr-gateway.service"]:
                self.reloads += 1
                steps = [self.as_service(line) for line in self.settings("ExecReload")]
                return self.is_active() and all(run_process(step, "").returncode == 0 for step in steps)
            case ["reset-failed", "cmr-gateway.service"]:
                pass
            case _:
                raise AssertionError(f"systemctl {arguments}")
        return True

    def is_active(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        self.starts += 1
        cache = self.root / "var/cache" / self.settings("CacheDirectory")[0]
        subprocess.run(["install", "-d", "-o", self.account()[0], cache], check=True)
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.as_service(self.settings("ExecStart")[0]), stdout=log, stderr=log)

    def stop(self):
        if self.is_active():
            self.process.terminate()
            self.process.wait(30)

    def settings(self, key):
        return [line.partition("=")[2] for line in self.loaded.splitlines() if line.startswith(f"{key}=")]

    def account(self):
        users = [line.split(":") for line in (self.root / "etc/passwd").read_text().splitlines()]
        return next(user[2:4] for user in users if [user[0]] == self.settings("User"))

    def as_service(self, line):
        uid, gid = self.account()
        line = " ".join([*self.settings("Environment"), line]).replace(
            "$MAINPID", str(self.process and self.process.pid)
        )
        line = line.replace("/usr/bin/", f"{self.root}/usr/bin/").replace("=/etc/", f"={self.root}/etc/")
        return [*self.inside, "setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "env", *line.split()]
