ARG BUILD_IMAGE=rust:1-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM ${BASE_IMAGE}
# The authorities that origins are verified against. Not next to the other COPY: Docker's classic
# builder loses that one's layer when this one changes nothing.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
# A new volume takes the owner of the folder that it is first mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/redoubt redoubt \
 && install -d -o redoubt -g redoubt -m 700 /var/lib/redoubt /homes \
 && install -d -o redoubt -g redoubt -m 755 /homes/postgres \
 && cd /homes \
 && install -d -o redoubt -g redoubt -m 700 setup freeze ledger release gateway egress runner \
      quota monitor freeze-2 freeze-3 ledger-2 gateway-2 egress-2
COPY --from=build /source/target/release/redoubt /usr/local/bin/redoubt
ENV REDOUBT_HOME=/var/lib/redoubt
USER 10001:10001
ENTRYPOINT ["redoubt"]
