"""Stands in for systemd on one machine, which is a root folder and a network namespace.

It takes the commands, user and environment from the installed service file, and applies none of its sandbox.
It only notes whether the routes unit would run. ../systemd/charms has the real systemd.
"""

import select
import socket
import subprocess
import uuid

from program import run_process


class Supervisor:
    def __init__(self, root, namespace):
        self.root, self.inside = root, ["nsenter", f"--net=/run/netns/{namespace}"]
        self.process, self.loaded, self.enabled = None, None, False
        self.has_routes, self.has_mirror = False, True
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
                state.symlink_to(self.root / "var/lib/cmr-gateway")
                return result
            case ["userdel", name]:
                return run_process([command[0], f"--prefix={self.root}", name], stdin)
            case ["env", _, "apt-get", *arguments]:
                return self.apt(command, arguments)
        return run_process([*self.inside, *command], stdin)

    def apt(self, command, arguments):
        if not self.has_mirror:
            return subprocess.CompletedProcess(command, 100, "", "E: Unable to locate package nftables")
        for package, program in {"nftables": "nft", "iproute2": "ip"}.items():
            if package in arguments:
                (self.root / "usr/bin" / program).touch(0o755)
        return subprocess.CompletedProcess(command, 0, "", "")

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
                self.has_routes = True
                return self.start()
            case ["reload", "cmr-gateway.service"]:
                self.reloads += 1
                steps = [self.as_service(line) for line in self.settings("ExecReload")]
                return self.is_active() and all(run_process(step, "").returncode == 0 for step in steps)
            case ["is-active", "cmr-gateway-routes.service"]:
                return self.has_routes
            case ["start" | "stop" as verb, "cmr-gateway-routes.service"]:
                self.has_routes = verb == "start"
            case ["reset-failed", *_] | ["try-restart", "cmr-gateway-routes.service"]:
                pass
            case _:
                raise AssertionError(f"systemctl {arguments}")
        return True

    def is_active(self):
        return self.process is not None and self.process.poll() is None

    def start(self):
        """Returns whether the service said that it is ready."""
        self.starts += 1
        subprocess.run(["install", "-d", "-o", self.account()[0], self.runtime_directory()], check=True)
        path = self.root / f"notify-{uuid.uuid4().hex[:8]}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify, self.log.open("a") as log:
            notify.bind(str(path))
            path.chmod(0o666)
            command = self.as_service(f"NOTIFY_SOCKET={path} {self.settings('ExecStart')[0]}")
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
            while self.is_active():
                if select.select([notify], [], [], 0.02)[0] and b"READY=1" in notify.recv(4096):
                    return True
        return False

    def runtime_directory(self):
        return self.root / "run" / self.settings("RuntimeDirectory")[0]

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
        line = " ".join([*self.settings("Environment"), f"RUNTIME_DIRECTORY={self.runtime_directory()}", line])
        line = line.replace("/usr/bin/", f"{self.root}/usr/bin/").replace("=/etc/", f"={self.root}/etc/")
        return [*self.inside, "setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "env", *line.split()]
