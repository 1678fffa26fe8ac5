// One suite of behaviours, on every store. It is one spec file so that each store's servers start once.
// To run it on one store: npm test -- contract.spec -t '\[cluster\]'
import './behaviours/exclusion';
import './behaviours/waiting';
import './behaviours/leases';
import './behaviours/adoption';
import './behaviours/re-entry';
import './behaviours/several-keys';
import './behaviours/sharing';
import './behaviours/recipes/rate-limit';
import './behaviours/recipes/run-once';
import './behaviours/recipes/idempotent';
import './behaviours/recipes/leader';
import './behaviours/notes';
import './behaviours/operating';
import './behaviours/neighbours';
import './behaviours/quorum';
import './behaviours/tidiness';
import { stopStores } from './stores';

afterAll(stopStores);
