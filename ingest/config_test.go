package ingest

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"github.com/replayring/replayring/graph"
	. "github.com/replayring/replayring/ingest/internal/kafkatest"
	"github.com/replayring/replayring/internal/fault"
)

func TestABadSourceIsRefusedWithTheCauseAndNothingIsHeld(t *testing.T) {
	k := NewTopic(t, 1)
	s := newServer(t, plainTable)
	for change, want := range map[string]string{
		`{"brokers": []}`:                                   "no brokers",
		`{"brokers": ["kafka"]}`:                            `broker "kafka"`,
		`{"brokers": ["a:1,b:2"]}`:                          "one HOST:PORT in each item",
		`{"brokers": ["PLAINTEXT://a:9092"]}`:               "HOST:PORT",
		`{"topic": "a b"}`:                                  `topic "a b"`,
		`{"table": ""}`:                                     "exactly one",
		`{"graph": "take"}`:                                 "exactly one",
		`{"table": "absent"}`:                               "absent",
		`{"format": "avro"}`:                                `format "avro"`,
		`{"ignore": ["time", "x"]}`:                         `every record needs "x"`,
		`{"ignore": [""]}`:                                  "empty key",
		`{"start": "first"}`:                                `start "first"`,
		`{"partitions": []}`:                                "partitions is empty",
		`{"partitions": [1, 0, 1]}`:                         "distinct",
		`{"partitions": [-1]}`:                              "from 0 up",
		`{"partitions": [0], "group": "g"}`:                 "at most one",
		`{"dead_letter_topic": "a/b"}`:                      "dead_letter_topic",
		`{"dead_letter_topic": "` + k.Name + `"}`:           "the topic being read",
		`{"tls": {"ca_file": "absent.pem"}}`:                "absent.pem",
		`{"tls": {"ca_file": "config_test.go"}}`:            "no PEM certificate",
		`{"tls": {"key_file": "config_test.go"}}`:           "cert_file",
		`{"sasl": {"mechanism": "PLAIN", "username": "u"}}`: "password",
		`{"sasl": {"mechanism": "GSSAPI", "username": "u", "password": "hunter2"}}`:              `"GSSAPI"`,
		`{"sasl": {"mechanism": "SCRAM-SHA-256", "username": "u", "password": "hunter2\u0007"}}`: "SCRAM forbids",
		`{"client_id": "` + strings.Repeat("a", 1<<15) + `"}`:                                    "client_id has 32768 bytes",
	} {
		bad := sourceOf(k)
		bad.Brokers = []string{k.Brokers[0]}
		Check(json.Unmarshal([]byte(change), &bad))
		_, err := New(s.engine, map[string]Source{"a": sourceOf(k), "b": bad}, s.options)
		if !errors.Is(err, fault.Invalid) || !strings.Contains(err.Error(), `source "b"`) ||
			!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: %v, want invalid with %q", change, err, want)
		}
	}
	if _, err := New(s.engine, map[string]Source{"a/0": sourceOf(k)}, s.options); !errors.Is(err, fault.Invalid) {
		t.Errorf("a name with a slash: %v, want invalid", err)
	}
	Check(s.engine.Remove(graph.Table, "replay"))
}

// selfSigned makes one certificate for the authority, the brokers and their clients.
func selfSigned(t *testing.T) (TLS, *tls.Config) {
	key := Must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		DNSNames: []string{"broker.test"}, NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true,
	}
	certificate := Must(x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key))
	write := func(kind string, data []byte) string {
		path := filepath.Join(t.TempDir(), "file.pem")
		Check(os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: data}), 0o600))
		return path
	}
	files := TLS{CAFile: write("CERTIFICATE", certificate), KeyFile: write("PRIVATE KEY", Must(x509.MarshalPKCS8PrivateKey(key))), ServerName: "broker.test"}
	files.CertFile = files.CAFile
	pool := x509.NewCertPool()
	pool.AddCert(Must(x509.ParseCertificate(certificate)))
	return files, &tls.Config{
		Certificates: []tls.Certificate{Must(tls.LoadX509KeyPair(files.CertFile, files.KeyFile))},
		RootCAs:      pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert, ServerName: files.ServerName,
	}
}

func TestTLSVerifiesBothSides(t *testing.T) {
	files, config := selfSigned(t)
	k := NewTopic(t, 0, kfake.TLS(config))
	k.Client = k.Connect(kgo.DialTLSConfig(config))
	k.Create(1)
	k.Send(0, Row(0))
	s := newServer(t, plainTable)
	source := groupOf(k)
	for want, wrong := range map[string]*TLS{
		"unknown authority": {ServerName: files.ServerName},
		"other.test":        {CAFile: files.CAFile, ServerName: "other.test"},
		"Metadata request":  {CAFile: files.CAFile, ServerName: files.ServerName},
		k.Brokers[0]:        nil,
	} {
		source.TLS = wrong
		s.start(source).awaitState(retrying, want)
		s.stop()
	}
	s.wantRows()
	source.TLS = &files
	s.start(source).awaitOffsets(1)
	s.wantRows(0)
}

func TestSASLLogsInWithEachMechanism(t *testing.T) {
	const password = "pass word,=1"
	for _, mechanism := range []string{"PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"} {
		t.Run(mechanism, func(t *testing.T) {
			k := NewTopic(t, 0, kfake.EnableSASL(), kfake.Superuser("PLAIN", "admin", "admin"), kfake.Superuser(mechanism, "reader", password))
			k.Client = k.Connect(kgo.SASL(plain.Auth{User: "admin", Pass: "admin"}.AsMechanism()))
			k.Create(1)
			k.Send(0, Row(0))
			source := groupOf(k)
			source.SASL = &SASL{Mechanism: strings.ToLower(mechanism), Username: "reader", Password: "wrong"}
			s := newServer(t, plainTable).start(source)
			s.awaitState(retrying, "check tls and sasl")
			s.stop()
			source.SASL.Password = password
			s.start(source).awaitOffsets(1)
			s.wantRows(0)
		})
	}
}
