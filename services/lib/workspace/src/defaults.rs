//! The names that mean something to a program on the host.

use std::ffi::OsStr;

/// What shells, editors, agents and hook managers run or obey once a folder is opened.
pub const PROJECT_SETTINGS: &[&str] = &[
    "*.code-workspace",
    ".aider.conf.yml",
    ".amazonq",
    ".claude/*.js*",
    ".claude/*.py",
    ".claude/*.sh",
    ".claude/agents",
    ".claude/commands",
    ".claude/hooks",
    ".claude/plugins",
    ".claude/skills",
    ".codex",
    ".continue",
    ".cursor",
    ".devcontainer",
    ".devcontainer.json",
    ".dir-locals.el",
    ".direnv",
    ".envrc",
    ".exrc",
    ".gemini",
    ".githooks",
    ".helix",
    ".husky",
    ".idea",
    ".kiro",
    ".lazy.lua",
    ".lefthook*",
    ".lvimrc",
    ".mcp.json",
    ".mise*.toml",
    ".nvim.lua",
    ".nvimrc",
    ".opencode/agent*",
    ".opencode/command*",
    ".opencode/opencode.json*",
    ".opencode/plugin*",
    ".opencode/tool*",
    ".pre-commit-config.yaml",
    ".qwen",
    ".roo",
    ".vscode",
    ".windsurf",
    ".zed",
    "lefthook-local.yml",
    "lefthook.yml",
    "mise.local.toml",
    "mise.toml",
    "opencode.json",
    "opencode.jsonc",
];

/// From any folder that is a repository's own.
pub const IN_GIT_FOLDER: &[&str] = &[
    "branches",
    "config",
    "config.lock",
    "hooks",
    "info/attributes",
    "objects/info/alternates",
    "remotes",
];

/// Files of a repository or a worktree, wherever they are. A folder of such a name is an ordinary one.
pub const REPOSITORY_FILES: &[&str] = &[
    ".git",
    ".hg/hgrc",
    "commondir",
    "config.worktree",
    "config.worktree.lock",
    "rebase-merge/git-rebase-todo",
    "rebase-merge/git-rebase-todo.lock",
    "rebase-merge/strategy",
    "sequencer/opts",
];

/// Packages carry their authors' editor settings and test keys, and nobody opens one as a project.
pub const DEPENDENCIES: [&str; 2] = ["node_modules", "site-packages"];

const OUTPUT: [&str; 10] = [
    ".gradle",
    ".mypy_cache",
    ".next",
    ".nuxt",
    ".parcel-cache",
    ".pytest_cache",
    ".ruff_cache",
    ".tox",
    ".turbo",
    "__pycache__",
];

/// Whether what is in a folder of this name is always a tool's, and can be made again.
pub fn is_output_folder(name: &OsStr) -> bool {
    OUTPUT.iter().chain(&DEPENDENCIES).any(|own| name == *own)
}

/// The file by which its tool marks a folder of this name as output.
pub fn may_be_output_folder(name: &OsStr) -> Option<&'static str> {
    match name.to_str()? {
        "target" => Some("CACHEDIR.TAG"),
        ".venv" | "venv" => Some("pyvenv.cfg"),
        _ => None,
    }
}

const BUILD_SCRIPTS: [&str; 31] = [
    ".cargo/config.toml",
    ".gitlab-ci.yml",
    ".npmrc",
    "build",
    "build.bazel",
    "build.gradle",
    "build.gradle.kts",
    "build.rs",
    "cargo.toml",
    "cmakelists.txt",
    "compose.yaml",
    "configure",
    "configure.ac",
    "conftest.py",
    "docker-compose.yml",
    "dockerfile",
    "flake.nix",
    "gemfile",
    "gnumakefile",
    "gradlew",
    "justfile",
    "makefile",
    "meson.build",
    "noxfile.py",
    "package.json",
    "pom.xml",
    "pyproject.toml",
    "rakefile",
    "setup.py",
    "taskfile.yml",
    "tox.ini",
];

/// Whether building, installing or testing the project runs what this file says.
pub fn is_build_script(path: &str) -> bool {
    let path = format!("/{}", path.to_ascii_lowercase());
    path.contains("/.github/workflows/")
        || path.ends_with(".mk")
        || BUILD_SCRIPTS
            .iter()
            .any(|own| path.strip_suffix(own).is_some_and(|it| it.ends_with('/')))
}
