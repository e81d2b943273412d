//! A package's way in and out. Nothing is stored but what its manifest says, and nothing runs that an
//! owner has not signed.

use std::{
    fs,
    io::{Read, Seek, Write},
};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use redoubt_chassis::{
    access::Caller,
    package::{
        self, Envelope, PIECE_BYTES, formats,
        transfer::{self, next},
    },
    trust::Signer,
};
use redoubt_model::{
    autonomy,
    freeze::{Action, Terms},
    identity::Role,
    record::Record,
    release::{Alias, Change, Entry, File, Format, Manifest, Stage, growth},
    token::{Mode, Released},
};
use redoubt_proto::{PackagePiece, package_piece::Kind};
use tokio::task::block_in_place;
use tonic::{Status, Streaming};

use crate::{
    admission::Release,
    database::{Rows, bounded},
};

pub struct Verified {
    pub manifest: Manifest,
    pub signed_by: String,
    pub released: Released,
}

pub fn refusal(error: anyhow::Error) -> Status {
    Status::failed_precondition(format!("{error:#}"))
}

impl Release {
    /// For a release that this service signed, the owner whose delegation it names.
    fn signers(&self, envelope: &Envelope, manifest: &Manifest) -> Result<Vec<Signer>> {
        let (trust, id) =
            (&self.node.trust, manifest.lineage.as_ref().and_then(|it| it.delegation.as_ref()));
        let Some(id) = id.filter(|_| envelope.is_signed_by(&trust.release)) else {
            return envelope.signers(trust);
        };
        let delegates = |terms: &Terms| {
            terms.scope == manifest.profile.scope
                && matches!(&terms.action, Action::Set { setting, .. } if setting == autonomy::DELEGATION)
        };
        let order = self
            .enforcer
            .order(id)
            .filter(|it| delegates(&it.terms))
            .context("its delegation is unknown")?;
        Ok(vec![trust.signer::<Terms>(&order.jwt)?.0])
    }

    /// Against the keys and orders as they are now. A key that was only rotated still vouches for what it
    /// signed, unless it is `new`.
    pub(super) fn verify(&self, envelope: &Envelope, is_new: bool) -> Result<Verified> {
        let (manifest, digest) = envelope.manifest()?;
        let (signers, scope) = (self.signers(envelope, &manifest)?, &manifest.profile.scope);
        let owner = signers
            .iter()
            .filter(|it| it.person.may(Role::Owner, scope).is_ok())
            .min_by_key(|it| it.revoked);
        let owner = owner.with_context(|| format!("its signer is no owner of {scope}"))?;
        let released = Released { digest, key: owner.public.id(), mode: Mode::Service };
        let (revocation, was_rotated) = self.enforcer.orders(|orders| {
            let revocation = orders.revoking_release(&released, scope).next();
            (revocation.map(|it| it.id.clone()), orders.was_rotated(&released.key))
        });
        if let Some(id) = revocation {
            bail!("it, or its signer's key, is revoked by {id}");
        }
        let name = &owner.person.name;
        ensure!(
            !owner.revoked || was_rotated && !is_new,
            "{name}'s key, which signed it, is revoked"
        );
        Ok(Verified { signed_by: owner.person.name.clone(), manifest, released })
    }

    pub(super) async fn envelope(&self, digest: &str) -> Result<Envelope, Status> {
        let select = sqlx::query_scalar("SELECT envelope FROM release.envelopes WHERE digest = $1");
        let text: String = bounded(select.bind(digest).fetch_one(&self.pool)).await?;
        Envelope::read(&text).map_err(refusal)
    }

    pub(super) async fn manifest(&self, digest: &str) -> Result<Manifest, Status> {
        Ok(self.envelope(digest).await?.manifest().map_err(refusal)?.0)
    }

    /// The outer error is Postgres's, and the inner one says why the release may not run.
    pub(super) async fn verified(&self, digest: &str) -> Result<Result<Verified>, Status> {
        let verified = self.verify(&self.envelope(digest).await?, false);
        Ok(verified.and_then(|it| {
            (it.released.digest == digest)
                .then_some(it)
                .context("what is stored is another release")
        }))
    }

    async fn receive(
        &self,
        pieces: &mut Streaming<PackagePiece>,
        (path, format): (&str, Option<Format>),
        (sha256, bytes): (&str, u64),
    ) -> Result<fs::File> {
        let (mut file, mut received) = (tempfile::tempfile_in(self.node.state())?, 0);
        while received < bytes {
            let Some(Kind::Data(data)) =
                next(pieces).await?.filter(|it| *it != Kind::Data(Default::default()))
            else {
                bail!("{path:?} was signed, and is missing")
            };
            block_in_place(|| file.write_all(&data))?;
            received += data.len() as u64;
        }
        block_in_place(|| {
            file.rewind()?;
            ensure!(
                package::digest(&file)? == (sha256.into(), bytes),
                "{path:?} has changed since it was signed"
            );
            formats::check(path, format, &file)?;
            file.rewind()?;
            Ok(file)
        })
    }

    async fn store_file(&self, sha256: &str, file: fs::File) -> Result<(), Status> {
        for position in 0_i32.. {
            let mut data = Vec::new();
            if block_in_place(|| (&file).take(PIECE_BYTES as u64).read_to_end(&mut data))? == 0 {
                break;
            }
            let insert = sqlx::query(
                "INSERT INTO release.pieces VALUES ($1, $2, $3) ON CONFLICT (sha256, position) DO UPDATE SET needed = now()",
            );
            bounded(insert.bind(sha256).bind(position).bind(data).execute(&self.pool)).await?;
        }
        Ok(())
    }

    pub(super) async fn store_files(
        &self,
        manifest: &Manifest,
        pieces: &mut Streaming<PackagePiece>,
    ) -> Result<(), Status> {
        for (path, file) in &manifest.files {
            let File::Plain { sha256, bytes, .. } = file else { continue };
            let received = self
                .receive(pieces, (path, manifest.models.get(path).copied()), (sha256, *bytes))
                .await;
            self.store_file(sha256, received.map_err(refusal)?).await?;
        }
        match next(pieces).await.map_err(refusal)? {
            Some(_) => {
                Err(Status::failed_precondition("the package has more in it than was signed"))
            }
            None => Ok(()),
        }
    }

    /// A signature takes the place of none, and never of another.
    pub(super) async fn store_envelope(
        &self,
        digest: &str,
        envelope: &Envelope,
    ) -> Result<(), Status> {
        let insert = sqlx::query(
            "INSERT INTO release.envelopes AS own VALUES ($1, $2) ON CONFLICT (digest) DO UPDATE SET envelope = $2 WHERE json_array_length(own.envelope::json -> 'signatures') = 0",
        );
        bounded(insert.bind(digest).bind(envelope.text()).execute(&self.pool)).await.map(drop)
    }

    /// What it permits that the name's baseline does not.
    pub(super) async fn growth(
        &self,
        alias: Option<&Alias>,
        manifest: &Manifest,
    ) -> Result<Vec<String>, Status> {
        let Some(last) = alias.and_then(Alias::baseline) else { return Ok(Vec::new()) };
        Ok(growth(
            &self.manifest(&last.digest).await?.profile.in_mode(&Mode::Service),
            &manifest.profile.in_mode(&Mode::Service),
        ))
    }

    /// Enters a package whose files are stored under its name.
    pub(super) async fn enter(
        &self,
        record: Record,
        envelope: &Envelope,
        signed_by: Option<String>,
        growth: Vec<String>,
    ) -> Result<(), Status> {
        let (Manifest { version, lineage, .. }, digest) = envelope.manifest().map_err(refusal)?;
        self.store_envelope(&digest, envelope).await?;
        let record = Record {
            signed_by: signed_by.clone(),
            content: Some(envelope.text()),
            ..record.with("growth", growth.clone()).with("lineage", serde_json::json!(lineage))
        };
        let stage = if signed_by.is_some() { Stage::Research } else { Stage::Candidate };
        self.change_alias(
            record,
            Change::Submit(
                version,
                Entry {
                    digest,
                    stage,
                    signed_by,
                    lineage,
                    growth,
                    approved_by: None,
                    since: 0,
                    reason: None,
                },
            ),
        )
        .await
    }

    /// Gives the release's name.
    pub(super) async fn take_package(
        &self,
        caller: &Caller,
        mut pieces: Streaming<PackagePiece>,
    ) -> Result<String, Status> {
        let envelope = transfer::envelope(&mut pieces).await.map_err(refusal)?;
        let Verified { manifest, signed_by, .. } = self.verify(&envelope, true).map_err(refusal)?;
        let (name, scope) = (&manifest.name, &manifest.profile.scope);
        let role = self.require_either(caller, scope)?;
        if manifest.lineage.is_some() {
            return Err(Status::failed_precondition(
                "only a job's work has a lineage; `redoubt release sign` makes this a release of your own",
            ));
        }
        self.require_writable(scope).await?;
        self.store_files(&manifest, &mut pieces).await?;
        let known = self.stored_aliases(Some(name), false).await?.pop();
        let growth = self.growth(known.as_ref().map(|it| &it.alias), &manifest).await?;
        let record =
            self.release_record(&caller.person.name, name, scope, "submit").allowed_as(role);
        self.enter(record, &envelope, Some(signed_by), growth).await.map(|()| name.clone())
    }

    pub(super) async fn give_package(&self, digest: &str) -> Result<Rows<PackagePiece>, Status> {
        let envelope = self.envelope(digest).await?;
        let places =
            envelope.manifest().map_err(refusal)?.0.files.into_values().flat_map(
                |file| match file {
                    File::Plain { sha256, bytes, .. } => Vec::from_iter(
                        (0..bytes.div_ceil(PIECE_BYTES as u64))
                            .map(|position| (sha256.clone(), position as i32)),
                    ),
                    File::Link { .. } => Vec::new(),
                },
            );
        let pool = self.pool.clone();
        let read = move |(sha256, position): (String, i32)| {
            let pool = pool.clone();
            async move {
                let select = sqlx::query_scalar(
                    "SELECT data FROM release.pieces WHERE sha256 = $1 AND position = $2",
                );
                let data =
                    bounded(select.bind(sha256).bind(position).fetch_optional(&pool)).await?;
                let data: Vec<u8> = data.ok_or_else(|| {
                    Status::not_found("this release's files were removed after retain_packages; submit its package again")
                })?;
                Ok(PackagePiece { kind: Some(Kind::Data(data.into())) })
            }
        };
        Ok(stream::iter([Ok(PackagePiece { kind: Some(Kind::Envelope(envelope.text())) })])
            .chain(stream::iter(places).then(read))
            .boxed())
    }
}
