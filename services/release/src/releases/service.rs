//! The RPCs about releases.

use redoubt_chassis::{access::Caller, keys::Evaluation};
use redoubt_model::{identity::Role, record::kind, scope::Scope};
use redoubt_proto::{
    AliasState, AliasesRequest, AliasesResponse, AutonomyRequest, AutonomyResponse, ChangeRequest,
    Delivered, EvaluateRequest, FetchRequest, InspectRequest, PackagePiece, releases_server,
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    admission::Release,
    database::{Answer, Rows},
};

impl Release {
    /// An owner or an operator. Gives the role.
    pub(super) fn require_either(&self, caller: &Caller, scope: &Scope) -> Result<Role, Status> {
        let role = if caller.person.may(Role::Owner, scope).is_ok() {
            Role::Owner
        } else {
            Role::Operator
        };
        caller.require(&self.node, role, scope).map(|()| role)
    }

    pub(super) async fn state_of(&self, name: &str) -> Answer<AliasState> {
        Ok(Response::new(self.describe(&self.alias(name).await?)))
    }
}

#[tonic::async_trait]
impl releases_server::Releases for Release {
    type FetchStream = Rows<PackagePiece>;
    type InspectStream = Rows<PackagePiece>;

    async fn submit(&self, request: Request<Streaming<PackagePiece>>) -> Answer<AliasState> {
        let caller = Caller::of(&request)?;
        self.state_of(&self.take_package(&caller, request.into_inner()).await?).await
    }

    async fn change(&self, request: Request<ChangeRequest>) -> Answer<AliasState> {
        self.change_name(request).await
    }

    async fn evaluate(&self, request: Request<EvaluateRequest>) -> Answer<AliasState> {
        let (caller, EvaluateRequest { name, evaluation }) =
            (Caller::of(&request)?, request.into_inner());
        let alias = self.alias(&name).await?.alias;
        caller.require(&self.node, Role::Auditor, &alias.scope)?;
        let signed = self.node.trust.person::<Evaluation>(&evaluation).ok();
        let is_fit = |(signer, it): &(_, Evaluation)| {
            *signer == caller.person
                && it.check.len() <= 128
                && alias.releases.values().any(|own| own.digest == it.digest)
        };
        let (_, Evaluation { digest, check, passed }) = signed.filter(is_fit).ok_or_else(|| Status::invalid_argument("a result is signed by whoever sends it, for a release of this name and a check of up to 128 bytes"))?;
        self.require_writable(&alias.scope).await?;
        let record = self
            .node
            .recorder
            .record(kind::EVALUATION, &name)
            .by(&caller.person.name, &alias.scope)
            .allowed_as(Role::Auditor);
        let record = record
            .with("release", digest)
            .with("check", check)
            .with("passed", passed)
            .with("evaluation", evaluation);
        self.node
            .recorder
            .commit(record)
            .await
            .map_err(|error| Status::unavailable(format!("the result is not recorded: {error}")))?;
        self.state_of(&name).await
    }

    async fn aliases(&self, request: Request<AliasesRequest>) -> Answer<AliasesResponse> {
        let (person, all) = (
            Caller::of(&request)?.person,
            self.stored_aliases(request.get_ref().name.as_deref(), false).await?,
        );
        Ok(Response::new(AliasesResponse {
            aliases: all
                .iter()
                .filter(|it| person.sees(&it.alias.scope))
                .map(|it| self.describe(it))
                .collect(),
        }))
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Answer<Self::FetchStream> {
        let (token, digest) = (self.run_of(&request.get_ref().token)?, &request.get_ref().digest);
        let mut named = token
            .release
            .iter()
            .map(|it| &it.digest)
            .chain(token.job().into_iter().flat_map(|it| it.inputs.values()));
        if !named.any(|it| it == digest) {
            return Err(Status::permission_denied("this run's token names no such package"));
        }
        self.give_package(digest).await.map(Response::new)
    }

    async fn inspect(&self, request: Request<InspectRequest>) -> Answer<Self::InspectStream> {
        let (caller, alias) =
            (Caller::of(&request)?, self.alias(&request.get_ref().name).await?.alias);
        let role = [Role::Approver, Role::Auditor]
            .into_iter()
            .find(|it| caller.person.may(*it, &alias.scope).is_ok());
        caller.require(&self.node, role.unwrap_or(Role::Owner), &alias.scope)?;
        self.give_package(
            &alias.entry(&request.get_ref().version).map_err(Status::not_found)?.digest,
        )
        .await
        .map(Response::new)
    }

    async fn deliver(&self, request: Request<Streaming<PackagePiece>>) -> Answer<Delivered> {
        Ok(Response::new(Delivered { news: self.take_product(request.into_inner()).await? }))
    }

    async fn autonomy(&self, request: Request<AutonomyRequest>) -> Answer<AutonomyResponse> {
        self.autonomy_of(&Caller::of(&request)?, request.into_inner()).await.map(Response::new)
    }
}
