//! Encrypts what is secret before Postgres sees it. The key follows from this service's signing key,
//! so every replica has it, and a copy of the database alone reveals nothing.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use redoubt_chassis::keys::SigningKey;
use tonic::Status;

pub struct Sealing(RandomizedNonceKey);

impl Sealing {
    pub fn new(key: &SigningKey) -> anyhow::Result<Self> {
        Ok(Self(RandomizedNonceKey::new(&AES_256_GCM, key.derive("redoubt sealing 1").as_ref())?))
    }

    /// It opens only with the same `context`.
    pub fn seal(&self, value: &str, context: &str) -> Result<Vec<u8>, Status> {
        let mut bytes = value.as_bytes().to_vec();
        let nonce = self.0.seal_in_place_append_tag(Aad::from(context), &mut bytes);
        Ok([nonce.map_err(|_| Status::internal("cannot encrypt"))?.as_ref(), &*bytes].concat())
    }

    pub fn open(&self, sealed: &[u8], context: &str) -> Result<String, Status> {
        let open = || {
            let (nonce, bytes) = sealed.split_first_chunk::<NONCE_LEN>()?;
            let mut bytes = bytes.to_vec();
            let value =
                self.0.open_in_place(Nonce::from(nonce), Aad::from(context), &mut bytes).ok()?;
            String::from_utf8(value.to_vec()).ok()
        };
        open().ok_or_else(|| {
            Status::data_loss("its row in the database has been altered; set it again")
        })
    }
}
