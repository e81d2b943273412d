//! Finds credentials in the files that lie beside programs, and takes them out of settings. It goes by
//! names and shapes, and leans towards finding one: a setting that is lost costs less than a key.

mod private_keys;
mod remove;
mod shapes;

use self::shapes::ends_with_any;
pub use self::{
    remove::{
        remove_from_command, remove_from_lines, remove_from_prose, remove_from_script,
        remove_from_value,
    },
    shapes::{looks_like_a_key, names_a_credential},
};

/// Stands for a credential in a command, where it must be one plain word.
const MASK: &str = "removed-by-redoubt";
/// How a setting's name ends when it holds a password. Its value may follow after a mere space.
const PASSWORD_ENDINGS: [&str; 7] =
    ["password", "passwd", "passphrase", "bindpw", "rootpw", "requirepass", "_pwd"];
const OTHER_ENDINGS: [&str; 8] =
    ["cookie", "psk", "dsn", "accesskey", "secretkey", "privatekey", "authkey", "licensekey"];
/// What stands before the credential in an `Authorization` header.
const SCHEMES: [&str; 3] = ["Bearer ", "Basic ", "token "];
const NOT_VALUES: [&str; 9] = ["true", "false", "yes", "no", "on", "off", "none", "null", "nil"];
/// How every JSON web token starts, and so what a search for one has.
const JWT_STARTS: [&str; 2] = ["ey", "eyJ"];
/// How a pattern that searches for credentials goes on after their name.
const PATTERNS: [&str; 5] = [".*", ".+", "\\s", "\\S", "\\w"];
/// What stands before `key` in the name of one that opens nothing.
const PLAIN_KEYS: [&str; 6] = ["cache", "foreign", "hot", "partition", "public", "sort"];
/// Of these URLs, the rest is the credential.
const WEBHOOKS: [&str; 3] =
    ["hooks.slack.com/services/", "discord.com/api/webhooks/", "api.telegram.org/bot"];
const MYSQL_CLIENTS: [&str; 4] = ["mariadb", "mysql", "mysqladmin", "mysqldump"];
const FILE_WORDS: [&str; 17] = [
    "auth",
    "cookie",
    "cookies",
    "credential",
    "credentials",
    "creds",
    "htpasswd",
    "key",
    "keys",
    "keytab",
    "netrc",
    "passwd",
    "password",
    "pgpass",
    "secret",
    "secrets",
    "token",
];

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}

fn names_a_password(name: &str) -> bool {
    ends_with_any(name, &PASSWORD_ENDINGS)
}

fn is_telling(name: &str) -> bool {
    names_a_credential(name) || names_a_password(name) || ends_with_any(name, &OTHER_ENDINGS)
}

/// Whether `value`, given under a telling name, is the credential itself and does not merely lead to it.
fn is_literal(name: &str, value: &str) -> bool {
    let names_a_variable = value.contains('_')
        && !value.contains(char::is_lowercase)
        && value.chars().all(is_in_name)
        && names_a_credential(value);
    let value = SCHEMES.iter().find_map(|scheme| value.strip_prefix(scheme)).unwrap_or(value);
    // Alone, this word is mostly that of a map, a sort or a keyboard.
    let mut parts = name.rsplit(['-', '_']);
    if parts.next().is_some_and(|last| last.eq_ignore_ascii_case("key"))
        && parts.next().is_none_or(|kind| {
            kind.is_empty() || PLAIN_KEYS.iter().any(|own| kind.eq_ignore_ascii_case(own))
        })
    {
        return looks_like_a_key(name, value);
    }
    let is_random = value.len() >= 32
        && !value.contains('.')
        && [char::is_uppercase, char::is_lowercase, char::is_numeric]
            .iter()
            .all(|kind| value.contains(kind));
    let is_a_path = value.starts_with(['/', '~']) && !is_random;
    let is_looked_up = value.starts_with(['`', '{', '=', '<'])
        || value
            .trim_start_matches('\\')
            .strip_prefix('$')
            .is_some_and(|rest| rest.starts_with(['{', '(']) || rest.chars().all(is_in_name));
    // In `grep 'password=|token=' x`, a further name follows the first.
    let is_searched_for = PATTERNS.iter().any(|start| value.starts_with(start))
        || value.starts_with('|') && value.ends_with(['=', ':'])
        || JWT_STARTS.contains(&value);
    value.contains(char::is_alphanumeric)
        && !(is_searched_for || is_a_path || is_looked_up || names_a_variable)
        && value.split('&').next() != Some(MASK)
        && !NOT_VALUES.iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// The value that `rest` gives to the name before it, as in `= "x"`, `": "x"` or `>x<`.
fn value_after<'a>(name: &str, rest: &'a str) -> Option<&'a str> {
    // A shell's `${NAME:?message}` gives it nothing, and `${NAME:-word}` the word.
    if rest.starts_with(":?") || rest.starts_with(":+") {
        return None;
    }
    if let Some(default) = rest.strip_prefix(":-") {
        return default.split('}').next();
    }
    let unquoted = rest.trim_start_matches(['"', '\'', ']']).trim_start();
    let takes_a_space =
        rest.starts_with([' ', '\t']) && (names_a_password(name) || name.starts_with("--"));
    let separated = unquoted.strip_prefix("=>").or(unquoted.strip_prefix(['=', ':', '>']));
    let value =
        separated.or(takes_a_space.then_some(unquoted))?.trim_start_matches([' ', '\t', '[']);
    if let Some(quoted) = value.strip_prefix(['"', '\'']) {
        let value = quoted.split(['"', '\'']).next()?;
        // In `grep 'token=' file`, the quote closes a pattern.
        let is_closing = value.starts_with(' ') && (value == quoted || value.trim().contains(' '));
        return (!is_closing).then_some(value);
    }
    let value = SCHEMES.iter().find_map(|scheme| value.strip_prefix(scheme)).unwrap_or(value);
    // Without quotes, a call or an index is code that fetches it, and `rows[own_key] = row` is code too.
    value
        .split([' ', '\t', '<', ',', ';', '"', '\''])
        .next()
        .filter(|word| !word.contains(['(', '[']) && !rest.starts_with("] "))
}

/// Each word of `line`, with what follows it.
fn words(line: &str) -> impl Iterator<Item = (&str, &str)> {
    let mut rest = line;
    std::iter::from_fn(move || {
        let from_word = &rest[rest.find(is_in_name)?..];
        let word;
        (word, rest) =
            from_word.split_at(from_word.find(|c| !is_in_name(c)).unwrap_or(from_word.len()));
        Some((word, rest))
    })
}

/// Letters mixed with digits, as no name and no word is.
fn is_opaque(word: &str) -> bool {
    word.len() >= 8
        && word.chars().all(|c| c.is_ascii_alphanumeric())
        && word.contains(char::is_alphabetic)
        && word.contains(char::is_numeric)
}

fn webhook_credentials(line: &str) -> impl Iterator<Item = &str> {
    let rests = WEBHOOKS.iter().flat_map(move |start| line.split(start).skip(1));
    let paths =
        rests.filter_map(|rest| rest.split(|c| !is_in_name(c) && c != '/' && c != ':').next());
    paths.filter(|path| path.len() >= 20)
}

/// The user and password of each URL that has a password, or a token in place of both.
pub fn url_credentials(line: &str) -> impl Iterator<Item = &str> {
    line.split("://").skip(1).filter_map(|url| {
        let (user, _) = url.split(['/', ' ', '"', '\'']).next()?.rsplit_once('@')?;
        let password = user.split_once(':').map(|(_, password)| password);
        let is_a_token = looks_like_a_key("token", user) || user.len() >= 12 && is_opaque(user);
        (password.is_some_and(|own| is_literal("password", own)) || is_a_token).then_some(user)
    })
}

/// Where `part`, which is a slice of `line`, starts in it.
fn offset(line: &str, part: &str) -> usize {
    part.as_ptr().addr() - line.as_ptr().addr()
}

/// The password in `curl -u name:password` or `mysql -ppassword`, if `option` is one of those.
fn password_in_option<'a>(line: &'a str, option: &'a str, rest: &'a str) -> Option<&'a str> {
    let edges = [' ', '"', '\'', '(', ')'];
    let follows = |programs: &[&str]| {
        line[..offset(line, option)].split(edges).any(|word| programs.contains(&word))
    };
    if (option.starts_with("-u") || option == "--user") && follows(&["curl"]) {
        let login = rest.trim_start_matches([' ', '=', '"', '\'']).split(edges).next()?;
        return Some(login.split_once(':')?.1);
    }
    let after = (option.starts_with("-p") && follows(&MYSQL_CLIENTS))
        .then(|| &line[offset(line, option) + "-p".len()..])?;
    after.trim_start_matches(['"', '\'']).split(edges).next()
}

/// The start of each credential that `line` gives to a telling name or option.
fn given_values(line: &str) -> impl Iterator<Item = &str> {
    words(line.trim_end()).filter_map(move |(name, rest)| match is_telling(name) {
        true => value_after(name, rest).filter(|value| is_literal(name, value)),
        false => {
            password_in_option(line.trim_end(), name, rest).filter(|it| is_literal("password", it))
        }
    })
}

/// The words that start as a well-known maker's keys do.
fn shaped_keys(line: &str) -> impl Iterator<Item = &str> {
    words(line).map(|(word, _)| word).filter(|word| looks_like_a_key("", word))
}

fn line_holds_one(line: &str) -> bool {
    shaped_keys(line).chain(webhook_credentials(line)).next().is_some()
        || url_credentials(line).next().is_some()
        || given_values(line).next().is_some()
}

fn text_holds_one(text: &str) -> bool {
    text.lines().any(line_holds_one) || private_keys::is_in(text)
}

/// Whether the setting `name` has a credential as its whole value, or somewhere other than a URL's login.
pub fn is_given_by(name: &str, value: &str) -> bool {
    is_telling(name) && is_literal(name, value)
        || private_keys::is_in(value)
        || shaped_keys(value)
            .chain(webhook_credentials(value))
            .chain(given_values(value))
            .next()
            .is_some()
}

/// For settings and scripts.
pub fn is_in(text: &str) -> bool {
    let is_bare_token =
        !text.trim().contains([' ', '\n']) && looks_like_a_key("token", text.trim());
    is_bare_token || text_holds_one(text) || has_one_below_its_name(text)
}

/// As YAML allows. It must be a word on a line of its own, since code and prose have such names too.
fn has_one_below_its_name(text: &str) -> bool {
    let mut open = None;
    text.lines().any(|line| {
        let Some((name, _)) = open.filter(|(_, column)| continues_a_value(line, *column)) else {
            open = opens_a_value(line).filter(|(name, _)| name.chars().all(is_in_name));
            return false;
        };
        let word = line.trim().trim_start_matches("- ").trim_matches(['"', '\'', ',']);
        !word.contains([' ', '#', '(']) && !word.ends_with(':') && is_literal(name, word)
    })
}

/// Whether a file or a folder is called as those that hold credentials are.
pub fn is_their_file_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.split(['.', '-', '_']).any(|word| FILE_WORDS.contains(&word))
        || [".p12", ".pfx", ".jks"].iter().any(|ending| name.ends_with(ending))
        || ["id_", ".env"].iter().any(|start| name.starts_with(start))
}

/// The telling name that `line` starts with, and its column, if its value goes on in the lines below.
fn opens_a_value(line: &str) -> Option<(&str, usize)> {
    let line = line.trim_start_matches('\u{feff}');
    let entry = line.trim_start_matches([' ', '\t', '-']);
    let (name, rest) = entry.split_once(':')?;
    let value = rest.split(" #").next()?.trim();
    let goes_on = value.trim_matches(['|', '>', '-', '+']).is_empty()
        || value.starts_with(['[', '{']) && !value.ends_with([']', '}']);
    // Only comments go on from a comment.
    let column = if entry.starts_with('#') { usize::MAX } else { line.len() - entry.len() };
    let name = name.trim_matches([' ', '"', '\'']);
    (goes_on && is_telling(name)).then_some((name, column))
}

/// Whether `line` belongs to the value of the name at `column`. A comment there may hold an old key.
fn continues_a_value(line: &str, column: usize) -> bool {
    let text = line.trim_start();
    let indent = line.len() - text.len();
    text.is_empty()
        || text.starts_with('#')
        || indent > column
        || indent == column && (text.starts_with("- ") || text.starts_with([']', '}']))
}
