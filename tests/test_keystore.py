import pytest
from eth_account import Account

from fl_chain import keystore

SECRET = bytes(range(32))


@pytest.fixture(params=["scrypt", "pbkdf2"])
def stored(request):
    """With a derivation that takes no time."""
    return Account.encrypt(SECRET, "right", kdf=request.param, iterations=2)


@pytest.mark.parametrize("section", ["crypto", "Crypto"])
def test_a_wrong_passphrase_is_called_that(stored, section):
    stored[section] = stored.pop("crypto")
    assert keystore.decrypt(stored, "right") == SECRET
    with pytest.raises(keystore.WrongPassphrase):
        keystore.decrypt(stored, "wrong")


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda k: k.clear(), id="empty"),
        pytest.param(lambda k: k.update(version=2), id="version"),
        pytest.param(lambda k: k.update(crypto=[]), id="no section"),
        pytest.param(lambda k: k["crypto"].pop("mac"), id="no mac"),
        pytest.param(lambda k: k["crypto"].update(kdf="argon2"), id="derivation"),
        pytest.param(lambda k: k["crypto"].update(ciphertext="not hex"), id="ciphertext"),
        pytest.param(lambda k: k["crypto"].update(ciphertext=""), id="no ciphertext"),
        pytest.param(lambda k: k["crypto"].update(mac=k["crypto"]["mac"][1:]), id="half a byte"),
        pytest.param(lambda k: k["crypto"]["kdfparams"].update(salt="zz"), id="salt"),
        pytest.param(lambda k: k["crypto"]["kdfparams"].pop("dklen"), id="no length"),
    ],
)
def test_a_damaged_keystore_is_not_blamed_on_the_passphrase(stored, damage):
    damage(stored)
    with pytest.raises(ValueError, match="not an Ethereum keystore") as raised:
        keystore.decrypt(stored, "right")
    assert not isinstance(raised.value, keystore.WrongPassphrase)
