"""Make the certificates with which a learner and its actors know each other. Needs the ``tls`` extra."""

import datetime
import os
import uuid
from pathlib import Path

from ..storage.files import StrPath
from .security import LEARNER_NAME

_LIFETIME = datetime.timedelta(days=5 * 365)


def make_credentials(folder: StrPath) -> tuple[Path, Path]:
    """Write ``learner.pem`` and ``actor.pem``, which only their owner can read, and return their paths.

    Each holds a key, its certificate, and that of an authority whose own key is never saved. An
    actor's file cannot be used to pose as the learner.
    """
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError as error:
        raise ImportError("Making credentials needs the tls extra: pip install cryptography") from error

    directory = Path(folder).expanduser()
    paths = directory / "learner.pem", directory / "actor.pem"
    if taken := [path for path in paths if path.exists()]:
        raise FileExistsError(f"{taken[0]} exists, and actors may depend on it. Choose another folder.")
    now, root_key, issuer = (
        datetime.datetime.now(datetime.UTC),
        ec.generate_private_key(ec.SECP256R1()),
        uuid.uuid4().hex,
    )

    def certificate(name: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        by, to = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, each)]) for each in (issuer, name))
        start = now - datetime.timedelta(days=2)  # Other machines' clocks may be behind.
        builder = x509.CertificateBuilder().issuer_name(by).subject_name(to).public_key(key.public_key())
        builder = builder.serial_number(x509.random_serial_number())
        builder = builder.not_valid_before(start).not_valid_after(now + _LIFETIME)
        for extension in (x509.BasicConstraints(ca=key is root_key, path_length=None), *extensions):
            builder = builder.add_extension(extension, critical=True)
        return builder.sign(root_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    root = certificate(issuer, root_key)
    uses = x509.ExtendedKeyUsageOID.SERVER_AUTH, x509.ExtendedKeyUsageOID.CLIENT_AUTH
    directory.mkdir(parents=True, exist_ok=True)
    for path, use, name in zip(paths, uses, (LEARNER_NAME, "actor.invalid"), strict=True):
        key = ec.generate_private_key(ec.SECP256R1())
        own = certificate(name, key, x509.ExtendedKeyUsage([use]), x509.SubjectAlternativeName([x509.DNSName(name)]))
        secret = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(f"compressed-replay {path.stem}\n".encode() + secret + own + root)
    return paths
