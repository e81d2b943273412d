//! The RPCs of `release`.

use std::time::Duration;

use prost::Message;
use redoubt_chassis::{
    access::{Caller, calling_subject},
    random_hex,
};
use redoubt_model::{
    identity::{Role, Service},
    profile::Profile,
    scope::Scope,
    token::{LONGEST_UNSANDBOXED_LIFE, RunToken, Unsandboxed},
};
use redoubt_proto::{
    AcceptRestoreRequest, AdmitRequest, ApplyRequest, Certificate, CertifyRequest, Done,
    ExtendRequest, IssueTokenRequest, IssuedToken, LaunchInput, ProfileRequest, ProfileResponse,
    ReissueRequest, Resealed, RunRequest, RunnerInvitation, launch_input::Kind, release_server,
};
use tonic::{Request, Response, Status};

use crate::{admission::Release, database::Answer, runs::Runner};

const MAX_PATH_BYTES: usize = 4096;

impl Release {
    async fn invite_for(
        &self,
        request: Request<CertifyRequest>,
        service: Service,
    ) -> Answer<RunnerInvitation> {
        let caller = Caller::of(&request)?;
        caller.require(&self.node, Role::Owner, &Scope::ALL)?;
        self.invite(&caller.person, service, &request.get_ref().public_key).await.map(Response::new)
    }

    fn claims(&self, token: &str, sandboxed: bool) -> Result<RunToken, Status> {
        match self.run_of(token)? {
            claims if claims.unsandboxed.is_none() == sandboxed => Ok(claims),
            _ => Err(Status::invalid_argument("this call is not for such a token")),
        }
    }
}

#[tonic::async_trait]
impl release_server::Release for Release {
    async fn admit(&self, request: Request<AdmitRequest>) -> Answer<IssuedToken> {
        let runner = Runner::of(&request, &request.get_ref().runner)?;
        let AdmitRequest { authorization, message, run, traceparent, .. } = request.into_inner();
        let (launcher, id) =
            self.requester(&runner, "Runner/Launch", (&authorization, &message))?;
        let Ok(LaunchInput { kind: Some(Kind::Launch(launch)) }) = LaunchInput::decode(&*message)
        else {
            return Err(Status::invalid_argument("that message is no launch"));
        };
        let request = AdmitRequest {
            authorization: id,
            runner: runner.name(),
            run,
            traceparent,
            profile: launch.profile,
            signature: launch.signature,
            command: launch.command,
            working_directory: launch.working_directory,
            secrets: launch.secrets,
            ..AdmitRequest::default()
        };
        match launch.route {
            Some(route) => self.admit_release(&launcher, request, route).await,
            None => self.admit_for(&launcher, request, None, None).await,
        }
    }

    async fn reissue(&self, request: Request<ReissueRequest>) -> Answer<IssuedToken> {
        let runner = Runner::of(&request, &request.get_ref().runner)?;
        let ReissueRequest { authorization, message, token, to_apply, .. } = request.into_inner();
        let (rpc, named) = match to_apply {
            true => ("Runner/Apply", ApplyRequest::decode(&*message).map(|it| it.run)),
            false => ("Runner/Resume", RunRequest::decode(&*message).map(|it| it.run)),
        };
        let resumer = self.requester(&runner, rpc, (&authorization, &message))?;
        let old = self.claims(&token, true)?;
        if named.ok().as_ref() != Some(&old.run) {
            return Err(Status::invalid_argument("this request was signed for another run"));
        }
        self.resume(resumer, runner, old, to_apply).await
    }

    async fn conclude(&self, request: Request<ExtendRequest>) -> Answer<Done> {
        let ExtendRequest { token, runner } = request.get_ref();
        let run = self.claims(token, true)?;
        self.end_run(&Runner::of(&request, runner)?, &run.run).await?;
        self.forget_secrets(&run).await?;
        self.withdraw_approvals(&run).await.map(|()| Response::new(Done {}))
    }

    async fn extend(&self, request: Request<ExtendRequest>) -> Answer<IssuedToken> {
        let ExtendRequest { token, runner } = request.get_ref();
        self.prolong(Runner::of(&request, runner)?, self.claims(token, true)?).await
    }

    async fn issue_token(&self, request: Request<IssueTokenRequest>) -> Answer<IssuedToken> {
        let person = Caller::of(&request)?.person;
        let IssueTokenRequest {
            profile,
            signature,
            life_seconds,
            working_directory,
            user_home,
            caller_state,
            secrets,
        } = request.into_inner();
        let life = Duration::from_secs(life_seconds);
        if life.is_zero() || life > LONGEST_UNSANDBOXED_LIFE {
            return Err(Status::invalid_argument("a token lasts from a second to 90 days"));
        }
        if working_directory.len() + user_home.len() + caller_state.len() > MAX_PATH_BYTES {
            return Err(Status::invalid_argument("the working directory's name is too long"));
        }
        let outside =
            Unsandboxed { working_directory: working_directory.clone(), user_home, caller_state };
        let run = format!("run-{}", random_hex(6));
        let request = AdmitRequest {
            run,
            profile,
            signature,
            working_directory,
            secrets,
            ..Default::default()
        };
        self.admit_for(&person, request, Some((outside, life)), None).await
    }

    async fn profile(&self, request: Request<ProfileRequest>) -> Answer<ProfileResponse> {
        let run = self.claims(&request.get_ref().token, false)?;
        let text = self.live_profile(&run).await?;
        let profile = Profile::from_json(&text).map_err(Status::data_loss)?;
        let values = match calling_subject(&request)?.service {
            Service::Runner => self.unrecorded_values(&profile, &run).await?,
            _ => Default::default(),
        };
        let authority = self.authority_for(&profile).await?;
        Ok(Response::new(ProfileResponse { profile: text, authority, values }))
    }

    async fn certify(&self, request: Request<CertifyRequest>) -> Answer<Certificate> {
        let (subject, CertifyRequest { public_key, host }) =
            (calling_subject(&request)?, request.get_ref());
        let pem = match host {
            Some(host) => self.certify_door(subject.service, host, public_key)?,
            None => self.renew_certificate(&subject, public_key)?,
        };
        Ok(Response::new(Certificate { pem }))
    }

    async fn accept_restore(&self, request: Request<AcceptRestoreRequest>) -> Answer<Resealed> {
        let caller = Caller::of(&request)?;
        caller.require(&self.node, Role::Owner, &Scope::ALL)?;
        let names = self.accept_rows(&caller.person.name, &request.get_ref().reason).await?;
        Ok(Response::new(Resealed { names }))
    }

    async fn invite_runner(&self, request: Request<CertifyRequest>) -> Answer<RunnerInvitation> {
        self.invite_for(request, Service::Runner).await
    }

    async fn invite_interlock(&self, request: Request<CertifyRequest>) -> Answer<RunnerInvitation> {
        self.invite_for(request, Service::Interlock).await
    }
}
