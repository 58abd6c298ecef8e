"""Makes TLS certificates with openssl."""

import subprocess

from harness.needs import program

AUTHORITY = "-addext keyUsage=keyCertSign"
SIGNED = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:false"


def make_certificate(folder, name, options=""):
    """Write NAME.crt and NAME.key. `SIGNED` needs the folder to have an `AUTHORITY` named `ca`."""
    command = (
        f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name}"
        f" -keyout {name}.key -out {name}.crt {options}"
    )
    subprocess.run([program("openssl"), *command.split()], cwd=folder, check=True)


def make_mutual_tls_certificates(folder):
    """Write a `ca`, and a loopback `server` and a `client` that it has signed."""
    make_certificate(folder, "ca", AUTHORITY)
    make_certificate(folder, "server", f"{SIGNED} -addext subjectAltName=IP:127.0.0.1")
    make_certificate(folder, "client", SIGNED)
