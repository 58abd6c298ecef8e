"""Reads and checks the TLS files of one port, so that a bad one stops the start with its name."""

import ssl
from pathlib import Path

from ..settings import SettingError, Settings


def load_tls(settings: Settings, port: str) -> ssl.SSLContext | None:
    """Make the TLS context of the "http" or "grpc" port, if it has TLS. Raises SettingError."""
    is_mutual = getattr(settings, f"{port}_use_ssl_mutual")
    if not is_mutual and not getattr(settings, f"{port}_use_ssl"):
        return None
    chain_path, key_path, roots_path = (
        getattr(settings, f"{port}_{name}") for name in ("server_cert", "server_key", "root_cert")
    )
    _check_readable(f"--{port}-server-cert", chain_path)
    _check_readable(f"--{port}-server-key", key_path)
    if is_mutual:
        _check_readable(f"--{port}-root-cert", roots_path)

    def no_passphrase() -> bytes:  # OpenSSL would otherwise prompt on the terminal.
        raise SettingError(f"--{port}-server-key {key_path}: it must not have a passphrase")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    if port == "grpc":
        context.set_alpn_protocols(["h2"])
    try:
        context.load_cert_chain(chain_path, key_path, no_passphrase)
    except ssl.SSLError as error:
        raise SettingError(
            f"--{port}-server-cert {chain_path} and --{port}-server-key {key_path} are not a PEM "
            f"certificate and its key ({error.reason or 'one cannot be parsed'})"
        ) from None
    if is_mutual:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(roots_path)
        except ssl.SSLError:
            raise SettingError(f"--{port}-root-cert {roots_path}: no PEM certificate") from None
    return context


def _check_readable(flag: str, path: Path) -> None:
    try:
        path.read_bytes()
    except OSError as error:
        raise SettingError(f"{flag} {path}: {error.strerror}") from None
