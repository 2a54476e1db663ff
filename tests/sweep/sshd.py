"""A real sshd on loopback, with keys and a config of its own."""

import getpass
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from project import wait_until

SSHD = Path("/usr/sbin/sshd")


@contextmanager
def sshd(folder, environ):
    """Gives the ssh options under which `login` and `login2` reach it, and `down` refuses connections."""
    assert SSHD.exists(), "these tests need Debian's openssh-server"
    Path("/run/sshd").mkdir(exist_ok=True)
    folder.mkdir()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
        (folder / ".bashrc").write_text("echo 'Welcome to 2 clusters'\n")
        variables = " ".join(f'"{name}={value}"' for name, value in (environ | {"HOME": folder}).items())
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            f"PidFile none\nStrictModes no\nAuthenticationMethods publickey\nUsePAM yes\nSetEnv {variables}\n"
        )
        (folder / "config").write_text(
            f"Host down\nPort {closed.getsockname()[1]}\n"
            f"Host *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {folder}/user\n"
            f"IdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile {folder}/known\n"
            "KexAlgorithms curve25519-sha256\n"
        )
        log = folder / "sshd.log"
        with subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", log]) as server:
            try:
                wait_until(lambda: log.exists() and "listening" in log.read_text(), "sshd")
                yield ["-F", str(folder / "config")]
            finally:
                server.terminate()
