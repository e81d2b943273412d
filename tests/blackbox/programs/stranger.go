// Checks a part of a ledger with Go's own transparency-log packages, and none of Redoubt's code.
// Its arguments are the bundle, the ledger's key and a witness's key. It prints what it has checked.
package main

import (
	"bytes"
	"crypto/ed25519"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type line struct {
	Checkpoint, Seal string
	Cosigned         []string
	Consistency      map[int64][]byte
	Index            int64
	Leaf, Proof      []byte
}

// A witness's key, as a verifier of C2SP's cosignature/v1.
type cosigner []string

func (it cosigner) Name() string    { return it[0] }
func (it cosigner) KeyHash() uint32 { return uint32(must(strconv.ParseUint(it[1], 16, 32))) }
func (it cosigner) Verify(text, signature []byte) bool {
	message := fmt.Sprintf("cosignature/v1\ntime %d\n%s", binary.BigEndian.Uint64(signature), text)
	return ed25519.Verify(must(base64.StdEncoding.DecodeString(it[2]))[1:], []byte(message), signature[8:])
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func hashes(joined []byte) (all []tlog.Hash) {
	for ; len(joined) > 0; joined = joined[tlog.HashSize:] {
		all = append(all, *(*tlog.Hash)(joined))
	}
	return all
}

func tree(text string, signer note.Verifier) tlog.Tree {
	lines := strings.Split(must(note.Open([]byte(text), note.VerifierList(signer))).Text, "\n")
	return tlog.Tree{N: must(strconv.ParseInt(lines[1], 10, 64)), Hash: must(tlog.ParseHash(lines[2]))}
}

func main() {
	var lines []line
	for _, text := range bytes.Split(bytes.TrimSpace(must(os.ReadFile(os.Args[1]))), []byte("\n")) {
		var parsed line
		check(json.Unmarshal(text, &parsed))
		lines = append(lines, parsed)
	}
	ledger, header, records := must(note.NewVerifier(os.Args[2])), lines[0], lines[1:len(lines)-1]
	head := tree(header.Checkpoint, ledger)
	for _, record := range records {
		check(tlog.CheckRecord(hashes(record.Proof), head.N, head.Hash, record.Index, tlog.RecordHash(record.Leaf)))
	}
	for _, text := range header.Cosigned {
		seen := tree(text, cosigner(strings.SplitN(os.Args[3], "+", 3)))
		check(tlog.CheckTree(hashes(header.Consistency[seen.N]), head.N, head.Hash, seen.N, seen.Hash))
	}
	must(note.Open([]byte(lines[len(lines)-1].Seal), note.VerifierList(ledger)))
	fmt.Println(len(records), "records,", len(header.Cosigned), "cosignature")
}
